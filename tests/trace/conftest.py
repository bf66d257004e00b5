from tests.lower.padded.conftest import padded_convolutions  # noqa: F401
