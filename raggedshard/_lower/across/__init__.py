"""Collectives across items: the named axis, and a trace cut into phases at each one."""
