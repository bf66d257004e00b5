"""The public mappings: `map`, `tree_map`, `value_and_grad` and `fill`."""
