"""Schedules: how a kernel is laid over blocks of threads, and its lowering to the loop IR."""
