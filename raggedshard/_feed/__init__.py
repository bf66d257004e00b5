"""Minibatches from a source of items, packed in the background."""
