"""`progress=True` on a stream: one bar, which the host advances."""

import contextlib
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def stream_bar(total: int | None, shown: bool) -> Iterator[Callable[[int], object]]:
    """Gives what to call with each number of finished items."""
    if not shown:
        yield lambda _: None
        return
    from tqdm.auto import tqdm  # On import it looks for notebook widgets, and warns if they are missing.

    with tqdm(total=total, unit="item", miniters=1) as bar:
        yield bar.update
