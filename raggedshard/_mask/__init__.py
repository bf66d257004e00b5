"""Automatic masking: trace a function once with symbolic sizes, then run it on padded arrays."""
