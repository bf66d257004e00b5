"""Ctrl-C, and the end of the process, in the middle of a pass."""

import contextlib
import itertools
import subprocess
import sys
import time

import pytest

import raggedshard as rs
from tests.feed.common import loader_threads, numbered
from tests.helpers import mesh_of

WAIT = 60  # Seconds after which a test that hangs fails.
ITEMS = numbered(4)
FILES = ("loader.py", "passes.py", "worker.py", "sources.py")


@contextlib.contextmanager
def interrupt(moment):
    """Python raises Ctrl-C as a function begins and as a C function returns. This is at one such moment of ours."""
    moments = itertools.count()

    def profile(frame, event, _):
        is_closing = frame.f_code.co_name in ("_alone", "<genexpr>")  # Python ignores an error in a dropped generator.
        if event in ("call", "c_return") and frame.f_code.co_filename.endswith(FILES) and not is_closing:
            if next(moments) == moment:
                raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.setprofile(None)


@pytest.mark.parametrize("form", [list, iter])
def test_ctrl_c_at_any_moment_loses_no_batch_and_leaves_no_thread(form):
    make = lambda: rs.Loader(form(ITEMS), batch_size=2, prefetch=1, buckets=rs.Buckets([9]), mesh=mesh_of(1))
    for moment in itertools.count():
        loader, seen = make(), []
        with contextlib.suppress(KeyboardInterrupt), interrupt(moment):
            for batch in loader:
                seen.append(batch)
            break
        deadline = time.monotonic() + WAIT
        while loader_threads():  # One that is still starting cannot be joined.
            assert time.monotonic() < deadline
            time.sleep(0.001)
        if form is list:
            state, loader = loader.state(), make()
            loader.restore(state)
        if loader.state()["epoch"] == 0:
            seen += loader
        assert [batch.indices.tolist() for batch in seen] == [[0, 1], [2, 3]]
    assert moment > 50


@pytest.mark.slow
def test_what_is_open_at_exit_ends_in_silence():
    code = """if True:
        import itertools, raggedshard as rs
        results = rs.map(abs).stream(itertools.count())
        passes = [iter(rs.Loader(itertools.count(), batch_size=2, prefetch=n)) for n in (0, 2)]
        print(next(results), *(len(next(one)) for one in passes))
    """
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stdout == "0 2 2\n" and "Exception ignored" not in done.stderr
