"""Short text for arrays, for use in a `repr`."""

from typing import Any

import jax
import numpy as np

from herdjax.numerics.unstable import is_traced


class _Text(str):
    __repr__ = str.__str__


def brief(tree: Any, digits: int = 4) -> str:
    """Like `repr`, with small arrays as plain numbers, and large or traced ones as their type and shape."""

    def text(leaf: Any) -> Any:
        if not isinstance(leaf, np.ndarray | np.generic | jax.Array | float):
            return leaf
        if not isinstance(leaf, float) and (is_traced(leaf) or leaf.size > 9):
            return _Text(f"{leaf.dtype}{list(leaf.shape)}")
        numbers = np.array2string(np.asarray(leaf), separator=", ", formatter={"float": lambda x: f"{x:.{digits}g}"})
        return _Text(" ".join(numbers.split()))

    return repr(jax.tree.map(text, tree, is_leaf=lambda node: not isinstance(node, dict | list | tuple)))
