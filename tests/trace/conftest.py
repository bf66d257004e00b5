from raggedshard._jax import patches
from tests.lower.padded.conftest import padded_convolutions  # noqa: F401


def is_symbolic_trace():
    """As opposed to the plain trace of a witness."""
    return patches.observer() is not None
