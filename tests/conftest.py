import os
import signal
from pathlib import Path

from benchmarks.compiling import QUICK_COMPILING

# Compiling is most of the suite's time, so the CPU backend skips its optimiser, except in tests/optimised.
# Four devices are for the mesh tests.
os.environ["XLA_FLAGS"] = " ".join(
    [*QUICK_COMPILING, "--xla_force_host_platform_device_count=4", os.environ.get("XLA_FLAGS", "")]
)
# The workers already fill the cores, and idle BLAS threads would spin on them.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import hypothesis
import jax
import pytest

from herdjax.numerics import unstable

# herdjax asks for level 1 for some of its programs, which would override the flags above and double their first call.
unstable._FAST_COMPILE["xla_backend_optimization_level"] = 0

hypothesis.settings.register_profile("quick", max_examples=15, deadline=None, derandomize=True, database=None)
hypothesis.settings.load_profile("quick")


@pytest.fixture(params=[False, True], ids=["x32", "x64"])
def x64(request):
    with jax.enable_x64(request.param):
        yield request.param


@pytest.fixture
def wide():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def cpu():
    """For tests of what only a CPU does, such as keeping to its small tiles."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture
def ctrl_c():
    """A shell that starts the tests in the background has them ignore the signal."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.fixture
def reference_data():
    """The folder of published data that some checks compare against. It is not part of this repository."""
    folder = Path(os.environ.get("HERDJAX_REFERENCE_DATA", ""))
    if not (folder / "paper").is_dir():
        pytest.skip("needs outside data: set HERDJAX_REFERENCE_DATA (see docs/benchmarks.md)")
    return folder


@pytest.fixture
def compilations():
    """A list that gains the name of each program that XLA compiles."""
    names = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            names.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield names
    jax.monitoring.unregister_event_duration_listener(listen)
