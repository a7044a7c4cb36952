"""The loop IR as C++."""
