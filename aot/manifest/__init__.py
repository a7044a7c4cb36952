"""A project's pyproject.toml, read into typed declarations."""
