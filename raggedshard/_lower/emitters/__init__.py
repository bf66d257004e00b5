"""From a list of stages to a program, for each kind of device."""
