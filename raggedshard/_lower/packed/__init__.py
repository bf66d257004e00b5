"""Lower a symbolic trace to stages, in which items' rows lie end to end and only what must be is padded."""
