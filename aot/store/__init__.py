"""Keeps results between processes and between builds."""
