"""The envelope of every format that users store: JSON, with a name and a version."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from raggedshard._core.errors import RaggedError


class Format(NamedTuple):
    name: str
    version: int
    noun: str  # What errors call it.
    fix: str

    def wrap(self, **fields: object) -> dict[str, Any]:
        return {"format": self.name, "version": self.version, **fields}

    def error(self, fault: str) -> RaggedError:
        return RaggedError(f"{self.noun} {fault}. {self.fix}")

    def unwrap(self, stored: Mapping[str, object] | str | bytes | bytearray) -> Mapping[str, Any]:
        """From the mapping itself, or from its JSON in any Unicode encoding."""
        if not isinstance(stored, Mapping):
            try:
                stored = json.loads(stored.removeprefix("\ufeff") if isinstance(stored, str) else stored)
            except (ValueError, TypeError, RecursionError) as error:
                raise self.error(f"cannot be read: {error}") from None
        if not isinstance(stored, Mapping) or stored.get("format") != self.name:
            raise self.error(f'has no "format": "{self.name}"')
        version = stored.get("version")
        if type(version) is not int:
            raise self.error(f"has version {version!r}, which is no whole number")
        if version != self.version:
            raise RaggedError(
                f"{self.noun} has version {version}, and this release reads version {self.version}. "
                "Upgrade raggedshard."
            )
        return stored


BUCKETS = Format("raggedshard.Buckets", 1, "The bucket JSON", "Pass the text that Buckets.to_json() returned, whole.")
LOADER = Format("raggedshard.Loader", 1, "The loader state", "Pass what Loader.state() returned, or its JSON, whole.")
