"""What is run: models of one item, their weights, and batches of items of realistic sizes."""
