"""Rewrite a convolutional trace so that an image's pixels are rows, which are then packed like any others."""
