"""Wrong answers of the CPU compiler. A probe for either would cost a compile, so they are known by version."""

from jaxlib.version import __version_info__

SKIPS_NAN = __version_info__ < (0, 12, 2)  # In a maximum or a minimum of 4,096 elements or more.
OVERWRITES_UNREAD_ROWS = __version_info__ < (0, 12, 2)  # In `x.at[1:].set(x[:-1])`.
