"""Names for JAX's types that it does not export, or exports in a form that type checkers cannot read."""

from typing import TYPE_CHECKING, TypeAlias

import jax
import numpy as np
from jax.extend import core
from jax.extend.core import Literal, Var

if TYPE_CHECKING:
    from jax._src.core import Trace as JaxTrace
    from jax._src.export.shape_poly import _DimExpr as Dim
    from jaxlib._jax import Device
    from jaxlib._jax.pytree import PyTreeDef
else:
    Dim = type(jax.export.symbolic_shape("n")[0])
    Device = jax.Device
    JaxTrace = object
    PyTreeDef = jax.tree_util.PyTreeDef

__all__ = ["Array", "Atom", "ClosedJaxpr", "Device", "Dim", "JaxTrace", "Length", "PyTreeDef"]

Array: TypeAlias = jax.Array | np.ndarray  # On a device, traced, or on the host.
Atom: TypeAlias = Var | Literal  # An operand of an equation.
ClosedJaxpr = core.ClosedJaxpr  # pyright: ignore[reportPrivateImportUsage]  # In newer JAX it is `Jaxpr` itself.
Length: TypeAlias = int | Dim  # Of an axis, in a symbolic trace.
