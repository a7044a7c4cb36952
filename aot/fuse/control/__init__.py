"""Turns a program's loops into loops inside one kernel, or else into loops over kernels."""
