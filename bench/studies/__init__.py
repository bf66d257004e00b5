"""Measurements with a command of their own: `python -m bench.scale` runs `scale.py`, and so on."""
