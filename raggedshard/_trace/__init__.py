"""Trace a function once over symbolic sizes: guards, counted work and blame. Nothing here lowers."""
