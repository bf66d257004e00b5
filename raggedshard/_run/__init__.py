"""Run a function over slabs: tracing by kind, the device program, and the public mappings."""
