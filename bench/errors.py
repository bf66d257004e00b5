"""The benchmark's one error."""


class BenchError(Exception):
    """Bad input, or a contender that cannot be timed fairly."""
