"""The model and the contenders of `python -m bench.sharded`."""
