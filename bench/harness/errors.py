"""The benchmark's errors."""


class BenchError(Exception):
    """Bad input, or a contender that cannot be timed fairly."""


class NotApplicable(BenchError):
    """A peer has no way to run this workload. The message says why."""


class Exhausted(BenchError):
    """A contender is about to run out of memory, or of memory maps. The message says which."""
