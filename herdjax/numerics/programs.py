"""The compiled programs that herdjax keeps. There are only so many, and the least recently used goes first.

On a CPU a program holds about three memory maps for each fused kernel, up to 2,000 in all, and a process that runs out
of maps aborts. `jax.jit` keeps a function's programs, for all shapes, for as long as the function lives. So each set of
shapes gets a function object of its own here. Dropping it frees that one program, and touches no cache of the user's.
"""

import functools
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any

import jax

MOST_PROGRAMS = 96  # a study of 256 runs with three outputs and a surrogate uses 36
FEWEST_PROGRAMS = 16  # kept even if maps are short, since each stage of a study goes back and forth among about as many
_MAP_LIMIT = Path("/proc/sys/vm/max_map_count")  # 65,530 by default

_programs: OrderedDict[Hashable, Any] = OrderedDict()
_lock = threading.RLock()


def jitted_for(
    function: Callable[..., Any], static: tuple[Hashable, ...], arrays: Sequence[Any], jit: Any = jax.jit
) -> Any:
    """`function(*static, *arrays)` as a jitted function of the arrays, to be called only on arrays like these."""
    key = jit, function, static, *[(array.shape, array.dtype) for array in arrays]
    with _lock:
        if (jitted := _programs.pop(key, None)) is None:
            while len(_programs) >= MOST_PROGRAMS or (len(_programs) >= FEWEST_PROGRAMS and _maps_are_short()):
                _programs.popitem(last=False)
            jitted = jit(functools.partial(function, *static))
        _programs[key] = jitted
    return jitted


def _maps_are_short() -> bool:
    """Whether the process has used half of the memory maps that Linux allows it. The rest are left to the user."""
    try:
        return 2 * Path("/proc/self/maps").read_bytes().count(b"\n") > int(_MAP_LIMIT.read_text(encoding="ascii"))
    except OSError:
        return False
