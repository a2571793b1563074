"""A progress bar that a compiled loop can drive."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from tqdm import tqdm

_bars: dict[tuple[str, int], Any] = {}


def report_progress(label: str, done: Array, total: Array | int) -> None:
    """Show that `done` of `total` steps are finished. This puts a host callback in the program."""

    def show(done: Any, total: Any) -> None:
        total = int(total)
        if (label, total) not in _bars:
            _bars[label, total] = tqdm(total=total, desc=label)
        bar = _bars[label, total]
        bar.update(int(done) - bar.n)
        if done >= total:
            _bars.pop((label, total)).close()

    jax.debug.callback(show, jnp.int32(done), jnp.int32(total))
