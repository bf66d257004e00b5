"""The masking rules, one module per family. Importing a module registers its rules."""

from raggedshard._mask.rules import (  # noqa: F401
    control,
    elementwise,
    indexing,
    layout,
    ordering,
    products,
    random,
    reductions,
    windows,
)
