"""BLAS on one thread. On small matrices its threads mostly spin, and take the cores from XLA's and from the caller's.

The limit is the whole process's, so it is in force only while every thread that may call a likelihood wants it.
"""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor

from threadpoolctl import ThreadpoolController

_controller = functools.cache(ThreadpoolController)  # making one scans the loaded libraries


class _Limit:
    def __init__(self) -> None:
        self.lock, self.undo, self.is_on = threading.Lock(), contextlib.ExitStack(), False
        self.holders: list[object] = []  # threads
        self.callers: list[object] = []  # threads, and executors, which stand for theirs

    @contextlib.contextmanager
    def among(self, members: list[object], member: object) -> Iterator[None]:
        members.append(member)
        try:
            self._update()
            yield
        finally:
            members.remove(member)
            self._update()

    def forget(self) -> None:
        """In a forked worker, which has none of the threads that would lift it."""
        self.lock, self.holders, self.callers = threading.Lock(), [], []
        self._update()

    def _update(self) -> None:
        with self.lock:
            is_wanted = bool(self.holders) and all(each in self.holders for each in self.callers.copy())
            if not is_wanted:
                self.undo.close()
            elif not self.is_on:
                self.undo.enter_context(_controller().limit(limits=1, user_api="blas"))
            self.is_on = is_wanted


_limit = _Limit()
if hasattr(os, "register_at_fork"):  # Windows does not fork
    os.register_at_fork(after_in_child=_limit.forget)


def one_blas_thread() -> contextlib.AbstractContextManager[None]:
    """For work of ours in NumPy."""
    return _limit.among(_limit.holders, threading.current_thread())


def sparing_the_likelihood(executor: Executor | None) -> contextlib.AbstractContextManager[None]:
    """For a run that calls one in this thread, or on the executor. Only a process pool is known to be out of reach."""
    is_apart = executor is None or isinstance(executor, ProcessPoolExecutor)
    return _limit.among(_limit.callers, threading.current_thread() if is_apart else executor)
