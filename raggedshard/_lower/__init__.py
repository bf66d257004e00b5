"""From a symbolic trace to operations on padded tiles or packed rows."""
