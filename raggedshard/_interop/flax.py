"""Flax NNX's objects, which have identity and change in place, carried across transformations that know only pytrees.

The caller's side *unties* a tree: each object's first appearance stays, and a later one becomes an `Alias`. The
function's side *ties* it again, and sends back its `Changes`. Both number the objects in the order of flattening.
Flax is never imported: none of its objects can exist before the user has done that.
"""

import dataclasses
import functools
import sys
import types
from collections.abc import Callable, Container
from typing import Any, NamedTuple

import jax

from raggedshard._jax.forwarding import is_forwarded


def is_a(value: Any, name: str) -> bool:
    """Whether `value` is of NNX's class of that name."""
    return issubclass(type(value), getattr(sys.modules.get("flax.nnx"), name, ()))


def is_train_state(value: Any) -> bool:
    return _role(type(value)) == "train state"


def is_object(value: Any) -> bool:
    return _role(type(value)) in ("variable", "module", "closed module")


@functools.lru_cache(1024)
def _role(cls: type) -> str | None:
    nnx, linen = sys.modules.get("flax.nnx"), sys.modules.get("flax.training.train_state")
    if issubclass(cls, getattr(nnx, "Variable", ())):
        return "variable"
    if issubclass(cls, getattr(nnx, "Pytree", ())):
        return "module" if jax.tree_util.is_tree_node(cls) else "closed module"
    if issubclass(cls, getattr(linen, "TrainState", ())):
        return "train state"
    return "method" if cls is types.MethodType else None


def with_owner(method: types.MethodType) -> Callable[..., Any]:
    """A bound method as a pytree, so that its object is an argument like any other."""
    return jax.tree_util.Partial(method.__func__, method.__self__)


@dataclasses.dataclass(frozen=True)
class Alias:
    """A static leaf that stands for the object of this number."""

    number: int


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Opened:
    """Stands for a module that is declared with `pytree=False`."""

    attributes: dict[str, Any]
    cls: type = dataclasses.field(metadata={"static": True})


def _stands_for_object(value: Any) -> bool:
    return type(value) in (Alias, _Opened) or _role(type(value)) in ("variable", "module")


class Changes(NamedTuple):
    """What a function did to the objects of a graph, by their numbers."""

    values: dict[int, Any]  # Of variables.
    edits: dict[int, dict[str, Any]]  # A module's attributes that were set, or all of a variable's metadata.
    deleted: dict[int, tuple[str, ...]]


class Graph:
    """The objects met so far in the trees that were tied or untied, in order."""

    def __init__(self) -> None:
        self.objects: list[Any] = []
        self.paths: list[tuple[Any, ...]] = []  # Known only for those that were tied.
        self.has_stand_ins = self.has_train_state = False  # The first: whether untying replaced anything.
        self._numbers: dict[int, int] = {}

    def flatten(self, tree: Any, whole: tuple[type, ...] = (), *, opens: bool = True) -> tuple[list[Any], Any]:
        """The leaves and the structure of the untied tree. Nodes of the types in `whole` are leaves.

        With `opens`, the objects in bound methods and the modules that are no pytrees count too.
        """
        objects, numbers, stand_ins = self.objects, self._numbers, []

        def visit(node: Any) -> bool:
            if (role := _role(cls := type(node))) is None:
                return cls in whole
            if role == "train state":
                self.has_train_state = True
            elif role == "method":
                if opens and is_object(node.__self__):
                    stand_ins.append((node, self.untie(with_owner(node), whole)))
            elif id(node) in numbers:
                stand_ins.append((node, Alias(numbers[id(node)])))
                return True
            elif opens or role != "closed module":
                numbers[id(node)] = len(objects)
                objects.append(node)
                if role == "closed module":
                    stand_ins.append((node, _Opened(self.untie(vars(node), whole), cls)))
            return False

        leaves, treedef = jax.tree.flatten(tree, visit)
        if not stand_ins:
            return leaves, treedef
        self.has_stand_ins = True
        stand_ins.reverse()
        leaves = [stand_ins.pop()[1] if stand_ins and leaf is stand_ins[-1][0] else leaf for leaf in leaves]
        return jax.tree.flatten(treedef.unflatten(leaves), lambda node: isinstance(node, whole))

    def untie(self, tree: Any, whole: tuple[type, ...] = (), *, opens: bool = True) -> Any:
        leaves, treedef = self.flatten(tree, whole, opens=opens)
        return treedef.unflatten(leaves)

    def tie(self, tree: Any, whole: tuple[type, ...] = (), path: tuple[Any, ...] = ()) -> Any:
        """The inverse of `untie`. Its new objects belong to the current trace, which may therefore change them."""

        def rebuild(where: tuple[Any, ...], node: Any) -> Any:
            if type(node) is Alias:
                return self.objects[node.number]
            if not _stands_for_object(node):
                return node
            is_variable = _role(type(node)) == "variable"
            cls = node.cls if type(node) is _Opened else type(node)
            made = jax.tree.map(lambda leaf: leaf, node) if is_variable else object.__new__(cls)
            self._numbers[id(made)] = len(self.objects)
            self.objects.append(made)
            self.paths.append((*path, *where))
            if type(node) is _Opened:
                vars(made).update(self.tie(node.attributes, whole, (*path, *where)))
            elif not is_variable:
                keyed, treedef = jax.tree.flatten_with_path(node, lambda child: child is not node)
                children = [self.tie(child, whole, (*path, *where, *key)) for key, child in keyed]
                vars(made).update(vars(treedef.unflatten(children)))
            return made

        return jax.tree.map_with_path(rebuild, tree, is_leaf=lambda x: _stands_for_object(x) or isinstance(x, whole))

    def part_from_parameters(self) -> None:
        """Trees that are untied later share only random streams and batch statistics with those before."""
        shared = (one for one in self.objects if is_a(one, "RngState") or is_a(one, "BatchStat"))
        self._numbers = {id(one): self._numbers[id(one)] for one in shared}

    def apply(self, changes: Changes) -> None:
        """Make the changes that were made to the other side's objects."""
        for number, value in changes.values.items():
            self.objects[number].set_raw_value(value)
        for number, edits in changes.edits.items():
            target = self.objects[number]
            if _role(type(target)) == "variable":
                target.set_metadata(edits)
                continue
            target._check_valid_context(lambda: "Cannot mutate a module from a different trace level")
            vars(target).update(edits)
            for name in changes.deleted.get(number, ()):
                del vars(target)[name]


def _held(value: Any) -> tuple[list[Any], Any]:
    """As far as the next objects."""
    return jax.tree.flatten(value, is_object)


def _is_same(value: Any, held: tuple[list[Any], Any] | None) -> bool:
    """NNX's own transformations assign to every variable, changed or not."""
    leaves, treedef = _held(value)
    return held is not None and treedef == held[1] and all(map(is_forwarded, leaves, held[0]))


class Watch:
    """Remembers what a graph's objects hold now."""

    def __init__(self, graph: Graph) -> None:
        self._before = [
            (one, (_held(one.get_raw_value()), _held(one.get_metadata())))
            if _role(type(one)) == "variable"
            else (one, {name: _held(value) for name, value in vars(one).items()})
            for one in graph.objects
        ]

    def changes(self, replaced: Container[int] = ()) -> Changes:
        """Since then. The arrays of the objects whose numbers are in `replaced` all count as changed."""
        found = Changes({}, {}, {})
        for number, (one, before) in enumerate(self._before):
            if isinstance(before, tuple):
                if number in replaced or not _is_same(one.get_raw_value(), before[0]):
                    found.values[number] = one.get_raw_value()
                if not _is_same(one.get_metadata(), before[1]):
                    found.edits[number] = one.get_metadata()
                continue
            edits = {
                name: value
                for name, value in vars(one).items()
                if not _is_same(value, before.get(name))
                or (number in replaced and any(isinstance(leaf, jax.Array) for leaf in before[name][0]))
            }
            if deleted := tuple(name for name in before if name not in vars(one)):
                found.deleted[number] = deleted
            if edits or deleted:
                found.edits[number] = edits
        return found


def tied(tree: Any) -> Any:
    """For a tree that was untied alone."""
    return Graph().tie(tree) if "flax.nnx" in sys.modules and Alias in map(type, jax.tree.leaves(tree)) else tree


def tied_like(model: Any, tree: Any, whole: tuple[type, ...] = ()) -> Any:
    """`tree`, which has the structure of `model`, with one object wherever `model` has the same one twice."""
    if "flax.nnx" not in sys.modules:
        return tree
    graph = Graph()
    leaves, treedef = graph.flatten(model, whole, opens=False)
    if not graph.has_stand_ins:
        return tree
    pairs = zip(leaves, treedef.flatten_up_to(tree))
    return Graph().tie(treedef.unflatten([old if type(old) is Alias else new for old, new in pairs]), whole)
