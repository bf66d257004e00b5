"""`pattern=`: the user's own statement of which axes vary."""

import ast
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from raggedshard._core import sizes
from raggedshard._core.errors import RaggedError
from raggedshard._core.leaves import locate
from raggedshard._core.sizes import Size
from raggedshard._plan.signature import Group, Signature, infer, split_dims

_Pattern: TypeAlias = str | Sequence[str | None] | frozenset[tuple[str, str]]
_OPERATORS = {ast.Add: sizes.add, ast.Sub: sizes.sub, ast.Mult: sizes.mul}
_SPELLING = 'Write one size per axis, as in "n, 128", "3, 16*h, 16*w" or "n - 1, ...".'


def _size(node: ast.expr, names: dict[str, int]) -> Size:
    match node:
        case ast.Constant(value=int(value)):
            return value
        case ast.Name(id=name) if name != "_":
            return sizes.symbol(names.setdefault(name, len(names)))
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](_size(left, names), _size(right, names))
        case ast.Call(func=ast.Name(id="floordiv" | "mod" | "max" | "min" as name), args=[left, right]):
            return (name, _size(left, names), _size(right, names))
    raise SyntaxError


def _parse(text: str | None, rank: int, names: dict[str, int]) -> list[Size | None]:
    """A size per axis, or `None` for an axis that is to be taken as it comes."""
    if text is None:
        return [None] * rank
    try:
        body = ast.parse(text.strip() or "()", mode="eval").body
        nodes = body.elts if isinstance(body, ast.Tuple) else [body]
        rest = bool(nodes) and isinstance(nodes[-1], ast.Constant) and nodes[-1].value is ...
        dims = [
            None if isinstance(node, ast.Name) and node.id == "_" else _size(node, names)
            for node in nodes[: len(nodes) - rest]
        ]
    except (SyntaxError, AttributeError):
        raise RaggedError(f"Cannot read the pattern {text!r}. {_SPELLING}") from None
    return dims + [None] * (rank - len(dims)) * rest


def _by_path(pattern: frozenset[tuple[str, str]], group: Group) -> list[str | None]:
    """An entry stands for the arrays at or under its path."""
    paths, ranks = group.kind.structure.array_paths(), group.kind.ranks
    for prefix, _ in sorted(pattern):
        if not any(path.startswith(prefix) for path in paths):
            raise RaggedError(
                f"pattern has an entry {prefix}, but the arrays of item {group.index[0]} are at {paths}. "
                "Give the pattern the item's keys."
            )
    texts = [next((text for prefix, text in pattern if path.startswith(prefix)), None) for path in paths]
    return [text if rank else None for text, rank in zip(texts, ranks)]


def _per_leaf(pattern: _Pattern, group: Group, arguments: int) -> list[str | None]:
    if isinstance(pattern, frozenset):
        return _by_path(pattern, group)
    ranks, structure = group.kind.ranks, group.kind.structure
    texts = list(pattern) if isinstance(pattern, tuple) else [pattern] * arguments
    if len(texts) == len(ranks) and isinstance(pattern, tuple):
        return texts  # pyright: ignore[reportReturnType]
    if len(texts) == arguments:
        trees = structure.treedef.children() if arguments > 1 else [structure.treedef]
        owners = [text for text, tree in zip(texts, trees) for _ in range(tree.num_leaves)]
        texts = [text for text, slot in zip(owners, structure.slots) if slot is None]
        return [text if rank or not any(ranks) else None for text, rank in zip(texts, ranks)]  # pyright: ignore
    if len(texts) == sum(rank > 0 for rank in ranks):
        remaining = iter(texts)
        return [next(remaining) if rank else None for rank in ranks]  # pyright: ignore[reportReturnType]
    raise RaggedError(
        f"pattern has {len(texts)} entries, but item {group.index[0]} has {len(ranks)} array leaves in "
        f"{arguments} mapped argument(s). Give one entry per argument or one per leaf."
    )


def _contradiction(group: Group, row: int, leaf: int, text: str | None) -> RaggedError:
    where = locate(f"Item {group.index[row]}", group.kind.structure.array_paths()[leaf])
    shapes = split_dims(group.dims[row].tolist(), group.kind.ranks)
    among = f" (the item's shapes are {shapes})" if len(shapes) > 1 else ""
    return RaggedError(
        f"{where} has shape {shapes[leaf]}, which contradicts the pattern {text!r}{among}. "
        "Correct the item or the pattern, or leave pattern out to have it inferred."
    )


def apply_pattern(pattern: _Pattern, group: Group, arguments: int) -> list[tuple[Group, Signature]]:
    """Check the group against the pattern. Items that differ in a placeholder axis are split apart."""
    kind = group.kind
    texts = _per_leaf(pattern, group, arguments)
    names: dict[str, int] = {}
    dims: list[Size | None] = []
    for leaf, (text, rank) in enumerate(zip(texts, kind.ranks)):
        parsed = _parse(text, rank, names)
        if len(parsed) != rank:
            raise _contradiction(group, 0, leaf, text)
        dims += parsed
    found = []
    for part in group.by_columns([column for column, dim in enumerate(dims) if dim is None]):
        signature = Signature.of(kind, [int(n) if dim is None else dim for dim, n in zip(dims, part.dims[0])])
        if unsolved := [name for name, index in names.items() if index not in signature.sources]:
            raise RaggedError(
                f"The pattern {pattern!r} does not determine {unsolved[0]!r}. Each name must be alone in "
                'some axis, apart from a factor and an offset, as in "2*n + 1".'
            )
        lengths = signature.solve(part.dims)
        wrong = sizes.tabulate(signature.dims, lengths) != part.dims
        for index, (column, _, _) in signature.sources.items():
            wrong[:, column] |= lengths[:, index] < 0
        if wrong.any():
            row, column = np.argwhere(wrong)[0].tolist()
            leaf = int(np.searchsorted(np.cumsum(kind.ranks), column, side="right"))
            raise _contradiction(part, row, leaf, texts[leaf])
        hollow = (lengths == 0).any(axis=1)  # No symbol can stand for 0.
        if not hollow.all():
            found.append((part.take(~hollow), signature))
        if hollow.any():
            found.append((part.take(hollow), infer(part.take(hollow))))
    return found
