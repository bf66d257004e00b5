"""How much one step of a device's loop should hold."""

_ACCELERATOR_SCALE = 2**8  # Not measured: a guess from the ratio of their widths.


def tile_work(platform: str) -> float:
    """In counted operations. On a CPU, more than this only spills out of the cache."""
    return 2**22 * (1 if platform == "cpu" else _ACCELERATOR_SCALE)


def tile_elements(platform: str) -> float:
    return 2**15 * (1 if platform == "cpu" else _ACCELERATOR_SCALE)


def power_of_two_below(value: float) -> int:
    return 1 << (max(1, int(value)).bit_length() - 1)
