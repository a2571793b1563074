"""The memory and the time that a function takes, estimated from its trace. They size tiles and pace polls."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from herdjax.numerics.unstable import Step, traced_steps

# Steps that the compiler folds into their neighbours, and of which a gradient keeps nothing.
_TRIVIAL = {"add", "add_any", "neg", "sub", "and", "not", "or", "eq", "ge", "gt", "le", "lt", "ne", "select_n", "iota"}
_TRIVIAL |= {"broadcast_in_dim", "concatenate", "reshape", "slice", "split", "squeeze", "transpose", "unstack"}
_TRIVIAL |= {"convert_element_type", "stop_gradient"}
_STEPS_IN_RBF = 4
_PRODUCTS_IN_STEP = 5  # how much faster a matrix product multiplies than a loop


class Footprint(NamedTuple):
    """What a function takes for each new argument."""

    floats: float  # the numbers that it, or its gradient, would hold if the compiler fused only the trivial steps
    work: float  # its time, in RBF values


def measured(function: Callable[..., Any], *examples: Any) -> tuple[Callable[..., Any], Footprint]:
    """`function`, for arguments like the examples and without being traced again, and its footprint."""
    again, steps = traced_steps(function, *examples)
    return again, _of_all(steps)


def _of_all(steps: list[Step]) -> Footprint:
    each = [_of_nested(step) if step.bodies else _of_plain(step) for step in steps if step.name not in _TRIVIAL]
    return Footprint(sum(part.floats for part in each), sum(part.work for part in each))


def _of_plain(step: Step) -> Footprint:
    size = sum(map(math.prod, step.outputs))
    if step.name.startswith("reduce"):  # it may have to store an operand that a trivial step made
        size = max(size, *map(math.prod, step.inputs))
    operations = size
    if step.name == "dot_general":
        operations += size * math.prod(step.inputs[0][axis] for axis in step.contracted) // _PRODUCTS_IN_STEP
    elif step.name in ("cholesky", "triangular_solve", "eigh"):
        operations += size * step.inputs[0][-1]
    return Footprint(size, operations / _STEPS_IN_RBF)


def _of_nested(step: Step) -> Footprint:
    parts = list(map(_of_all, step.bodies))
    floats, work = max(part.floats for part in parts), sum(part.work for part in parts)
    if step.name == "cond":  # the dearer branch is a fallback
        return Footprint(floats, min((part.work for part in parts if part.work), default=0))
    if step.name == "scan" and any(inner.is_checkpoint for inner in step.bodies[0]):  # each turn is recomputed
        return Footprint(floats + sum(map(math.prod, step.outputs)), step.turns * work)
    return Footprint(step.turns * floats, step.turns * work)
