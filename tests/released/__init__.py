"""What each release offered and stored, and every later commit must honour.

The folder that is named after a commit was written by that commit, with `record.py`. When a test fails, mend the
library and leave those files alone. Nothing here uses a private name.
"""

import json
from pathlib import Path

FOLDER = Path(__file__).parent
RELEASES = ["21b9340", "0f7fae9"]


def recorded(release, name):
    return json.loads((FOLDER / release / f"{name}.json").read_text(encoding="utf-8"))


def distinct_records(name):
    """Each release, case and record in the files of that name, but for those that repeat an earlier release's."""
    seen = []
    for release in RELEASES:
        for case, record in recorded(release, name).items():
            if (case, record) not in seen:
                seen.append((case, record))
                yield release, case, record
