"""Finding attention in a trace, so that it can run as a stage of its own."""
