"""The C++ and Python that go into every wheel."""
