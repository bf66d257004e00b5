"""Functions of one item that contain a loop, and their peers. `python -m bench.loops` times them."""
