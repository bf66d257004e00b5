"""What commit 21b9340 released, and every later commit must honour.

The JSON files here were written by that commit, with `record.py`. When a test fails, mend the library and leave
the files alone. Nothing in this folder uses a private name.
"""

import json
from pathlib import Path

FOLDER = Path(__file__).parent


def recorded(name):
    return json.loads((FOLDER / f"{name}.json").read_text(encoding="utf-8"))
