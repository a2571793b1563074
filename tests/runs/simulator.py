"""What worker processes run. It does not import herdjax, which they must not need."""

import os
import sys

import numpy as np


def smooth(x):
    return np.exp(x[0]) * np.cos(2 * x[1])


def random(x):
    return np.random.default_rng().normal()


def needing(path, x):
    return smooth(x) + len(path.read_bytes())


def calls(folder):
    return len(list(folder.glob("call-*")))


def dying_once(folder, fatal_call, x):
    """Kills its process on that call, counted over all processes."""
    assert "herdjax" not in sys.modules
    call = 0
    while not _is_created(folder / f"call-{call}"):
        call += 1
    return os._exit(9) if call == fatal_call else smooth(x)


def _is_created(path):
    try:
        path.touch(exist_ok=False)
    except FileExistsError:
        return False
    return True
