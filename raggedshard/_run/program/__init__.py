"""The device program, its derivative, and the `Executable` that lowers, compiles and launches it."""
