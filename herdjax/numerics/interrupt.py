"""Ctrl-C for compiled loops, which XLA would otherwise run to their end.

An eager call with a long loop runs in a second thread while the main one waits, and the loop asks the host now and then
whether to go on. If not, it ends early and its result is thrown away. Raising inside the program would be simpler, but
would leave the other devices of a mesh waiting for ever. Every other program is as if this module did not exist.
"""

import concurrent.futures
import contextvars
import enum
import threading
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from herdjax.numerics.device import on_cpu
from herdjax.numerics.footprint import measured
from herdjax.numerics.unstable import is_eager

# In RBF values on a CPU. Shorter loops, of under a second or so, keep JAX's persistent cache, which takes no callbacks.
_LONG_WORK = 6e8
_POLLS_IN_LONG_WORK = 8  # a poll costs as much as 1% of the work between two
_ACCELERATOR_SPEEDUP = 30  # a low guess, since many cards are slow in float64


class Polling(enum.IntEnum):
    """What a long loop does when it is traced."""

    NEVER = enum.auto()
    NOT_YET = enum.auto()  # it ends the trace, so that the call starts again with ALWAYS
    ALWAYS = enum.auto()


class _LongLoopError(Exception):
    pass


_polling = contextvars.ContextVar("polling", default=Polling.NEVER)
_WAKE_SECONDS = 0.1
_stop = threading.Event()


def poll(work: float, turn: Array, turns: int) -> Array | bool:
    """False once the user has pressed Ctrl-C. A loop joins by adding `& poll(work, turn, turns)` to its condition.

    `work` is the whole loop's cost in RBF values, and `turn` counts up by one to about `turns`. Unless the loop is long
    and the call eager, this is a plain True. Inside a `shard_map`, the loop must hold no collective.
    """
    if not _is_polled(work):
        return True
    stride = max(1, int(turns * _long_work() / (_POLLS_IN_LONG_WORK * work)))
    flag = jax.ShapeDtypeStruct((), bool)
    return lax.cond(
        turn % stride == 0, lambda: jax.pure_callback(_goes_on, flag, turn, vmap_method="sequential"), lambda: True
    )


def polled_while(
    goes_on: Callable[[Array, Any], Any], step: Callable[[Array, Any], Any], start: Any, work: float, turns: int
) -> Any:
    """`lax.while_loop` that Ctrl-C ends. Both functions take the turn and the state. The rest is as for `poll`."""

    def is_unfinished(loop: tuple[Array, Any]) -> Array:
        return goes_on(*loop) & poll(work, loop[0], turns)

    return lax.while_loop(is_unfinished, lambda loop: (loop[0] + 1, step(*loop)), (jnp.int32(0), start))[1]


def polled_scan(
    step: Callable[[Any, Any], tuple[Any, Any]], start: Any, items: Any, work: float | None = None
) -> tuple[Any, Any]:
    """`lax.scan` that skips the turns after Ctrl-C. A gradient keeps only each turn's arguments and recomputes it.

    By default `work` is read from the step's trace.
    """
    turns = len(jax.tree.leaves(items)[0])
    step, footprint = measured(step, start, jax.tree.map(lambda leaf: leaf[0], items))
    work = turns * footprint.work if work is None else work
    if not _is_polled(work):
        return lax.scan(jax.checkpoint(step, prevent_cse=False), start, items)

    def skip(state: Any, item: Any) -> tuple[Any, Any]:
        return state, jax.tree.map(jnp.zeros_like, jax.eval_shape(step, state, item)[1])

    unless_stopped = jax.checkpoint(lambda going, *both: lax.cond(going, step, skip, *both), prevent_cse=False)

    def polled(carry: tuple[Array, Any], numbered: tuple[Array, Any]) -> tuple[tuple[Array, Any], Any]:
        going = lax.cond(carry[0], lambda: poll(work, numbered[0], turns), lambda: False)
        state, result = unless_stopped(going, carry[1], numbered[1])
        return (going, state), result

    (_, state), results = lax.scan(polled, (jnp.array(True), start), (jnp.arange(turns), items))
    return state, results


def _long_work() -> float:
    return _LONG_WORK * (1 if on_cpu() else _ACCELERATOR_SPEEDUP)


def _is_polled(work: float) -> bool:
    if _polling.get() is Polling.NEVER or work < _long_work():
        return False
    # One host of several must not stop alone, and callbacks need JAX's CPU backend.
    options = jax.config.values
    if jax.process_count() > 1 or "cpu" not in (options["jax_platforms"] or "cpu") or options["jax_disable_jit"]:
        return False
    if _polling.get() is Polling.NOT_YET:
        raise _LongLoopError
    return True


def _goes_on(turn: Array) -> np.bool_:
    return np.bool_(not _stop.is_set())


def with_polling(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` with a `Polling` as a first, static argument. Once jitted, it is for `call_interruptibly`."""

    def traced(polling: Polling, *args: Any) -> tuple[Any, ...]:
        outer = _polling.set(polling)
        try:
            return (function(*args),)
        except _LongLoopError:
            return ()  # unlike an error, this is kept in jit's cache
        finally:
            _polling.reset(outer)

    traced.__name__ = function.__name__
    return traced


def call_interruptibly(jitted: Callable[[Polling], Any], arrays: list[Any]) -> Any:
    """Call a function that `with_polling` made. `jitted` gives it, jitted, with its `Polling` filled in."""
    if not is_eager():
        results = jitted(_polling.get())(*arrays)
        if not results:
            raise _LongLoopError
        return results[0]
    sees_signals = threading.get_ident() == threading.main_thread().ident
    if results := jitted(Polling.NOT_YET if sees_signals else Polling.NEVER)(*arrays):
        return results[0]
    # JAX's settings belong to a thread, so the program is made in this one.
    program, x64 = jitted(Polling.ALWAYS).lower(*arrays).compile(), jax.enable_x64.value

    def run() -> Any:
        with jax.enable_x64(x64):
            return jax.block_until_ready(program(*arrays))[0]

    with concurrent.futures.ThreadPoolExecutor(1) as worker:
        worker.submit(int).result()  # starts the thread now, or Ctrl-C could come while the program starts with it
        running = worker.submit(run)
        try:
            while concurrent.futures.wait([running], _WAKE_SECONDS).not_done:  # a signal may come just before a wait
                pass
            return running.result()
        finally:
            _stop.set()
            running.add_done_callback(lambda _: _stop.clear())
