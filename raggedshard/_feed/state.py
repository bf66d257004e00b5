"""A loader's stored state, and whether it belongs to the loader that is to restore it."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from raggedshard._core import formats
from raggedshard._core.errors import RaggedError
from raggedshard._feed import identity
from raggedshard._feed.chunks import Batching
from raggedshard._feed.contents import Contents
from raggedshard._feed.order import Turn
from raggedshard._feed.sources import Cursor, Mark

Stored: TypeAlias = Mapping[str, object] | str | bytes  # A state, or its JSON.

# A state that was saved as a pytree is restored into a new one, so the tree of the format must never change.
# What later releases know of a source is therefore written as words of its "type": `grain arguments=17`.
_WORDS = ("arguments", "items", "contents")
_WORD = re.compile(rf" ({'|'.join(_WORDS)})=(\S*)")


class Member(NamedTuple):
    """One process's loader."""

    batching: Batching
    source: identity.Identity
    cursor: Cursor


def turn_of(rank: int, batchings: Sequence[Batching]) -> Turn:
    """Processes take a batch's worth in turn, so that a global batch is what a single process would have drawn."""
    if not batchings[rank].shard:
        return Turn()
    sizes = [batching.batch_size or 1 for batching in batchings]
    return Turn(sum(sizes[:rank]), sum(sizes[: rank + 1]), sum(sizes))


def write_state(epoch: int, members: Sequence[Member | None], contents: Contents | None) -> dict[str, Any]:
    """Before the first pass a process has not heard from the others, which are then `None`."""

    checksum = {} if contents is None else {"contents": ",".join(map(str, contents))}

    def record(member: Member) -> dict[str, object]:
        place, mark = member.cursor
        source = _with_words({**member.source, **checksum})
        return {**member.batching._asdict(), "source": source, "place": place, "mark": mark._asdict()}

    records = [member and record(member) for member in members]
    return json.loads(json.dumps(formats.LOADER.wrap(epoch=epoch, processes=records)))


def _with_words(source: identity.Identity) -> identity.Identity:
    words = "".join(f" {name}={source[name]}" for name in _WORDS if name in source)
    entries = {name: value for name, value in source.items() if name not in _WORDS}
    return {**entries, "type": f"{source['type']}{words}"}


def _source_of(record: object) -> dict[str, int | str]:
    """With an entry for each word."""
    source = _field(record, "source", dict)
    text = _field(source, "type", str)
    words = {name: int(value) if value.isdecimal() else value for name, value in _WORD.findall(text)}
    return {**source, "type": _WORD.sub("", text).rstrip(), **words}


def _field(record: object, name: str, *types: type) -> Any:
    if not isinstance(record, Mapping) or name not in record:
        raise formats.LOADER.error(f'is cut short: it has no "{name}"')
    value = record[name]
    if type(value) not in types or (type(value) is int and value < 0):
        raise formats.LOADER.error(f'is damaged: its "{name}" is {value!r}')
    return value


def _member(record: object) -> Member:
    nothing = type(None)
    batching = Batching(
        _field(record, "batch_size", int, nothing),
        _field(record, "budget", int, float, nothing),
        _field(record, "shuffle", bool),
        _field(record, "seed", int),
        _field(record, "drop_last", bool),
        _field(record, "shard", bool),
    )
    place = _field(record, "place", int)
    stored = _field(record, "mark", dict)
    mark = Mark(_field(stored, "place", int), _field(stored, "state", dict, nothing))
    if mark.place > place or not (mark.state is None or mark.state.keys() & {"json", "hex", "digest"}):
        raise formats.LOADER.error(f'is damaged: its "mark" is {stored!r}')
    source = _source_of(record)
    source.pop("contents", None)  # They hold for one epoch, and `check_contents` compares them.
    return Member(batching, source, Cursor(place, mark))


def _check(stored: Member, own: Member, ignored: Sequence[str]) -> None:
    for name, was, now in zip(Batching._fields, stored.batching, own.batching):
        if was != now and name not in ignored:
            raise RaggedError(
                f"The loader state is from a Loader with {name}={was!r}, but this one has {name}={now!r}, so items "
                f"would be skipped or seen twice. Pass {name}={was!r}, or start afresh."
            )
    differing = identity.differences(stored.source, own.source, ignored)
    if identity.is_another_pipeline(differing):
        raise RaggedError(
            "The loader state is from another source: this Grain pipeline differs in its data, its steps or their "
            "seeds, so items could be skipped or seen twice. Build the same pipeline, or start afresh. If it does give "
            f"the same items in the same order, delete {' and '.join(map(json.dumps, sorted(differing)))}, name and "
            'value, from the state\'s "source".'
        )
    if differing:
        raise RaggedError(
            f"The loader state is from another source: it was {stored.source}, and this one is {own.source}. "
            "Pass the same items in the same order, or start afresh."
        )


def check_contents(state: Stored, own: Callable[[], Contents]) -> None:
    """A state from between epochs, or from an earlier release, has none. `read_state` has accepted this one."""
    first = next(filter(None, formats.LOADER.unwrap(state)["processes"]))
    text = _source_of(first).get("contents")
    if text is None:
        return
    try:
        checksum, floats, blocks = str(text).split(",")
        stored = Contents(int(checksum), float(floats), int(blocks))
    except ValueError:
        raise formats.LOADER.error(f'is damaged: its "contents" are {text!r}') from None
    if not own().matches(stored):
        raise RaggedError(
            "The loader state is from another source: some items have changed or moved, so items could be skipped or "
            "seen twice. Pass the same items in the same order, or start afresh. If each item is still in its place, "
            'delete the word "contents=..." from the "type" of the state\'s "source".'
        )


def read_state(state: Stored, own: Member, rank: int, processes: int) -> tuple[int, list[Member | None]]:
    """The epoch, and each process's loader as far as the state tells. That of `rank` is always there."""
    stored = formats.LOADER.unwrap(state)
    epoch = _field(stored, "epoch", int)
    members = [None if record is None else _member(record) for record in _field(stored, "processes", list)]
    known = [member for member in members if member]
    if not known:
        raise formats.LOADER.error('is cut short: its "processes" are empty')
    if len(members) == processes:
        member = members[rank]
        if member is not None:
            _check(member, own, ["shard"] if processes == 1 else [])
        members[rank] = own._replace(cursor=member.cursor if member else Cursor())
        return epoch, members

    if not (own.batching.shard or processes == 1) or not (known[0].batching.shard or len(members) == 1):
        raise RaggedError(
            f"The loader state is from {len(members)} process(es) and there are now {processes}, but with "
            "shard=False each has a source of its own. Resume on as many processes, or start afresh."
        )
    sizes = [(member or known[0]).batching.batch_size or 0 for member in members]
    ignored = ["shard", identity.AUGMENTATION]
    if sum(sizes) == processes * (own.batching.batch_size or 0):  # The global batch keeps its size.
        ignored.append("batch_size")
    _check(known[0], own, ignored)
    cursor = _common_cursor(known) if len(known) == len(members) else Cursor()
    return epoch, [own._replace(cursor=cursor)] * processes


def _common_cursor(members: Sequence[Member]) -> Cursor:
    """The cursor of any number of processes, provided that these have seen all places before it, and no other."""
    place = max(member.cursor.place for member in members)
    turns = [turn_of(rank, [member.batching for member in members]) for rank in range(len(members))]
    if any(turn.first_from(member.cursor.place) < place for member, turn in zip(members, turns)):
        raise RaggedError(
            f"The loader state is from {len(members)} processes that had got unevenly far, as they do with a budget. "
            "Resume on as many, or from a state taken between epochs."
        )
    return Cursor(place, max((member.cursor.mark for member in members), key=lambda mark: mark.place))
