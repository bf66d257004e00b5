"""`progress=True`, before any item runs: a line that says what a first call is waiting for."""

import contextlib


def phase(label: str, shown: bool) -> contextlib.AbstractContextManager[object]:
    """The line is cleared when the block ends."""
    if not shown:
        return contextlib.nullcontext()
    from tqdm.auto import tqdm  # On import it looks for notebook widgets, and warns if they are missing.

    return tqdm(desc=label, bar_format="{desc} ...", leave=False)
