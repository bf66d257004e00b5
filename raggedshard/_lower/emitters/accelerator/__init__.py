"""The emitter for a GPU or a TPU: a pack is one straight line over all its rows."""
