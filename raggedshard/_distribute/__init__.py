"""Different functions of no arguments, each run on one device."""
