"""The emitter for a CPU: loops over small blocks of rows, which stay in the cache."""
