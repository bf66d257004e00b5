"""Checkpoints through Orbax. Only `args.py` may be imported without it."""
