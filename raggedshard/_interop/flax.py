"""Flax NNX's objects, which have identity and change in place, carried across transformations that know only pytrees.

The caller's side *unties* a tree: each object's first appearance stays, and a later one becomes an `Alias`. The
function's side *ties* it again, and sends back its `Changes`. Both number the objects in the order of flattening.
Flax is never imported: none of its objects can exist before the user has done that.

`nnx.split` and `nnx.merge` cannot do this job. An untied tree keeps the form of the user's, which gives gradients their
type, results their layout and errors their paths, and it has the objects behind bound methods. `nnx.update` cannot
take the place of `Graph.apply`: it deletes no attribute, sets no static one, and ties no new one to an old object.
"""

import dataclasses
import functools
import sys
import types
from collections.abc import Callable, Container
from typing import Any, NamedTuple, Protocol, TypeGuard, TypeVar

import jax
from jax.tree_util import KeyPath

from raggedshard._jax.forwarding import is_forwarded
from raggedshard._jax.types import PyTreeDef

Tree = TypeVar("Tree")


class Variable(Protocol):
    """What is used of `nnx.Variable`."""

    def get_raw_value(self) -> Any: ...
    def set_raw_value(self, value: object, /) -> None: ...
    def get_metadata(self) -> dict[str, object]: ...
    def set_metadata(self, metadata: dict[str, object], /) -> None: ...


def is_a(value: object, name: str) -> TypeGuard[Variable]:
    """Whether `value` is of NNX's class of variables of that name."""
    return issubclass(type(value), getattr(sys.modules.get("flax.nnx"), name, ()))


def is_train_state(value: object) -> bool:
    return _role(type(value)) == "train state"


def is_variable(value: object) -> TypeGuard[Variable]:
    return _role(type(value)) == "variable"


def is_object(value: object) -> bool:
    return _role(type(value)) in ("variable", "module", "closed module")


@functools.lru_cache(1024)
def _role(cls: type) -> str | None:
    nnx = sys.modules.get("flax.nnx")
    linen = sys.modules.get("flax.training.train_state")
    if issubclass(cls, getattr(nnx, "Variable", ())):
        return "variable"
    if issubclass(cls, getattr(nnx, "Pytree", ())):
        return "module" if jax.tree_util.is_tree_node(cls) else "closed module"
    if issubclass(cls, getattr(linen, "TrainState", ())):
        return "train state"
    return "method" if cls is types.MethodType else None


def with_owner(method: types.MethodType) -> Callable[..., object]:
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

    attributes: dict[str, object]
    cls: type = dataclasses.field(metadata={"static": True})


def _stands_for_object(value: object) -> bool:
    return type(value) in (Alias, _Opened) or _role(type(value)) in ("variable", "module")


class Changes(NamedTuple):
    """What a function did to the objects of a graph, by their numbers."""

    values: dict[int, object]  # Of variables.
    edits: dict[int, dict[str, object]]  # A module's attributes that were set, or all of a variable's metadata.
    deleted: dict[int, tuple[str, ...]]


class Graph:
    """The objects met so far in the trees that were tied or untied, in order."""

    def __init__(self) -> None:
        self.objects: list[Any] = []
        self.paths: list[KeyPath] = []  # Known only for those that were tied.
        self.has_stand_ins = False  # Whether untying replaced anything.
        self.has_train_state = False
        self._numbers: dict[int, int] = {}

    def flatten(self, tree: object, whole: tuple[type, ...] = (), *, opens: bool = True) -> tuple[list[Any], PyTreeDef]:
        """The leaves and the structure of the untied tree. Nodes of the types in `whole` are leaves.

        With `opens`, the objects in bound methods and the modules that are no pytrees count too.
        """
        if "flax" not in sys.modules:
            return jax.tree.flatten(tree, lambda node: type(node) in whole)
        objects = self.objects
        numbers = self._numbers
        stand_ins: list[tuple[object, object]] = []  # Each node that is to be replaced, and by what.

        def visit(node: Any) -> bool:
            cls = type(node)
            role = _role(cls)
            if role is None:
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

    def untie(self, tree: Tree, whole: tuple[type, ...] = (), *, opens: bool = True) -> Tree:
        leaves, treedef = self.flatten(tree, whole, opens=opens)
        return treedef.unflatten(leaves)

    def tie(self, tree: Tree, whole: tuple[type, ...] = (), path: KeyPath = ()) -> Tree:
        """The inverse of `untie`. Its new objects belong to the current trace, which may therefore change them."""

        def rebuild(where: KeyPath, node: object) -> object:
            if type(node) is Alias:
                return self.objects[node.number]
            if not _stands_for_object(node):
                return node
            cls = node.cls if type(node) is _Opened else type(node)
            made = jax.tree.map(lambda leaf: leaf, node) if is_variable(node) else object.__new__(cls)
            self._numbers[id(made)] = len(self.objects)
            self.objects.append(made)
            self.paths.append((*path, *where))
            if type(node) is _Opened:
                vars(made).update(self.tie(node.attributes, whole, (*path, *where)))
            elif not is_variable(node):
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
            if is_variable(target):
                target.set_metadata(edits)
                continue
            target._check_valid_context(lambda: "Cannot mutate a module from a different trace level")
            vars(target).update(edits)
            for name in changes.deleted.get(number, ()):
                del vars(target)[name]


class _Snapshot(NamedTuple):
    """What a value holds, with any NNX object in it as a leaf."""

    leaves: list[object]
    treedef: PyTreeDef

    @classmethod
    def of(cls, value: object) -> "_Snapshot":
        return cls(*jax.tree.flatten(value, is_object))

    def matches(self, value: object) -> bool:
        """NNX's own transformations assign to every variable, so a value that they only passed on is unchanged."""
        now = _Snapshot.of(value)
        return now.treedef == self.treedef and all(map(is_forwarded, now.leaves, self.leaves))

    def has_arrays(self) -> bool:
        return any(isinstance(leaf, jax.Array) for leaf in self.leaves)


def _parts(one: object) -> dict[str, object]:
    return {"value": one.get_raw_value(), "metadata": one.get_metadata()} if is_variable(one) else vars(one)


class Watch:
    """Remembers what a graph's objects hold now."""

    def __init__(self, graph: Graph) -> None:
        self._objects = list(graph.objects)
        self._before = [{name: _Snapshot.of(part) for name, part in _parts(one).items()} for one in self._objects]

    def changes(self, replaced: Container[int] = ()) -> Changes:
        """Since then. The arrays of the objects whose numbers are in `replaced` all count as changed."""
        found = Changes({}, {}, {})
        for number, (one, before) in enumerate(zip(self._objects, self._before)):
            now = _parts(one)
            changed = {name for name in now if name not in before or not before[name].matches(now[name])}
            if is_variable(one):
                if "value" in changed or number in replaced:
                    found.values[number] = one.get_raw_value()
                if "metadata" in changed:
                    found.edits[number] = one.get_metadata()
                continue
            if number in replaced:
                changed |= {name for name in before if before[name].has_arrays()}
            edits = {name: value for name, value in now.items() if name in changed}
            deleted = tuple(name for name in before if name not in now)
            if deleted:
                found.deleted[number] = deleted
            if edits or deleted:
                found.edits[number] = edits
        return found


def copied(tree: Tree, whole: tuple[type, ...]) -> Tree:
    """With new objects that hold the same arrays. Unlike `nnx.clone`, it copies the objects of bound methods too."""
    return Graph().tie(Graph().untie(tree, whole), whole)


def tied(tree: Tree) -> Tree:
    """For a tree that was untied alone."""
    return Graph().tie(tree) if "flax.nnx" in sys.modules and Alias in map(type, jax.tree.leaves(tree)) else tree


def tied_like(model: object, tree: Tree, whole: tuple[type, ...] = ()) -> Tree:
    """`tree`, which has the structure of `model`, with one object wherever `model` has the same one twice."""
    if "flax.nnx" not in sys.modules:
        return tree
    graph = Graph()
    leaves, treedef = graph.flatten(model, whole, opens=False)
    if not graph.has_stand_ins:
        return tree
    pairs = zip(leaves, treedef.flatten_up_to(tree))
    return Graph().tie(treedef.unflatten([old if type(old) is Alias else new for old, new in pairs]), whole)
