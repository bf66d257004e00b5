"""Items in contiguous per-device slabs: `Batch`, `pack` and `unpack`."""
