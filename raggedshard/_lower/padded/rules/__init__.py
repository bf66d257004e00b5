"""The masking rules, by family. Importing a module registers its rules."""

from raggedshard._lower.padded.rules import (  # noqa: F401
    attention,
    control,
    elementwise,
    fourier,
    indexing,
    linear_algebra,
    ordering,
    products,
    random,
    rearranging,
    reductions,
    windows,
)
