"""The GPU back end: schedules, Triton source, cubins, and the C++ that launches them."""
