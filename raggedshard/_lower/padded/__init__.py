"""Lower a symbolic trace to padded arrays, masking whatever would read the padding."""
