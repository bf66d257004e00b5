"""`map`, `tree_map`, `value_and_grad` and `fill`: arguments in, results out."""
