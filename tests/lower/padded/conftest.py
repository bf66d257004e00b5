import pytest

from tests.helpers import padding_images


@pytest.fixture(autouse=True)
def padded_convolutions():
    """Or the masking rules for windows would not run. `packing()` overrides it."""
    with padding_images():
        yield
