"""Rewrites that give the same answers in forms that the CPU compiler runs faster, or runs right."""
