"""BLAS on one thread. On small matrices its other threads mostly spin, which doubles the CPU time on two cores.

A limit is the whole process's with some BLAS libraries and one thread's with others, and threadpoolctl may ignore a
thread that did not set it. So only the main thread sets one, and lifts it itself at the end of the same block.
"""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from typing import Any

from threadpoolctl import ThreadpoolController

_controller = functools.cache(ThreadpoolController)  # making one scans the loaded libraries
_lock = threading.RLock()  # the main thread holds it during a limit, so that a run elsewhere waits to start
_limits: list[Any] = []  # those in force, from the outermost
_callers: list[object] = []  # the threads that may call a likelihood, and executors, which stand for theirs


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    """For work of ours in NumPy. It does nothing outside the main thread, or while another may call a likelihood."""
    with contextlib.ExitStack() as undo:
        if (thread := threading.current_thread()) is threading.main_thread():
            undo.enter_context(_lock)
            if all(each is thread for each in _callers.copy()):
                _limits.append(undo.enter_context(_controller().limit(limits=1, user_api="blas")))
                undo.callback(_limits.pop)
        yield


@contextlib.contextmanager
def user_code_keeps_blas_threads(executor: Executor | None) -> Iterator[None]:
    """While the user's likelihood may run on another thread, `one_blas_thread` sets no limit that would slow it.

    It runs in this thread, or on the executor. Only a process pool is known to be out of a limit's reach.
    """
    caller = threading.current_thread() if executor is None or isinstance(executor, ProcessPoolExecutor) else executor
    with _lock:
        _callers.append(caller)
    try:
        yield
    finally:
        _callers.remove(caller)


def _lift_in_child() -> None:
    """A worker that is forked during a limit never reaches the end of that block."""
    global _lock
    _lock = threading.RLock()
    if _limits:
        _limits[0].restore_original_limits()
        _limits.clear()


if hasattr(os, "register_at_fork"):  # Windows does not fork
    os.register_at_fork(after_in_child=_lift_in_child)
