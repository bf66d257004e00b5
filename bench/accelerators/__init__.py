"""What `python -m bench.accelerator` needs: its model and peers, and a way to count programs without a GPU."""
