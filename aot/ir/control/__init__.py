"""Loops of run-time length: in a program, inside one kernel, and among a plan's steps."""
