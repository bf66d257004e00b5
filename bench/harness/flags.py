"""The flags that the studies share."""

import argparse
from pathlib import Path


def json_file(text: str) -> Path:
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"cannot write {path}: give a file name in a folder that exists")
    return path


def parse_study(
    arguments: list[str], name: str, about: str | None, *, repeats: int, of: str, quick: str
) -> argparse.Namespace:
    """`of` says what is repeated, and `quick` what a smoke test runs."""
    parser = argparse.ArgumentParser(prog=f"python -m bench.{name}", description=about, allow_abbrev=False)
    add = parser.add_argument
    add("--devices", type=int, default=2, metavar="N", help="virtual if on a CPU (default: 2)")
    add("--repeats", type=int, metavar="N", help=f"{of} (default: {repeats})")
    add("--json", type=json_file, metavar="FILE", help="also write the results here")
    add("--quick", action="store_true", help=f"a smoke test: {quick}")
    options = parser.parse_args(arguments)
    if options.repeats is None:
        options.repeats = 1 if options.quick else repeats
    if min(options.devices, options.repeats) < 1:
        parser.error("--devices and --repeats must be at least 1")
    return options
