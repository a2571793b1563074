"""BLAS on one thread. On matrices this small its threads mostly wait: ten times the work, if the cores are busy."""

import contextlib
import functools
import threading
from collections.abc import Iterator

from threadpoolctl import ThreadpoolController

_controller = functools.cache(ThreadpoolController)  # making one scans the loaded libraries
_lock, _limit, _holders = threading.Lock(), contextlib.ExitStack(), list[None]()


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    """The limit is the whole process's, so among threads that overlap, the first sets it and the last lifts it."""
    with _lock:
        if not _holders:
            _limit.enter_context(_controller().limit(limits=1, user_api="blas"))
        _holders.append(None)
    try:
        yield
    finally:
        with _lock:
            _holders.pop()
            if not _holders:
                _limit.close()
