"""What `compress` compiles, and the memory that it takes."""

import re
import tracemalloc

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import herdjax as hj

ROWS = np.random.default_rng(0).gamma(2.0, size=(3000, 2))  # more than the pool
TINY_LIMIT = 2**20


def test_nearby_sizes_share_a_program(compilations):
    rows = jax.device_put(ROWS[:300].astype(np.float32))
    for n in range(70, 126, 5):
        summary = hj.compress(rows, n, weighting="equal")
        indices = np.asarray(summary.indices)
        assert len(set(indices)) == n
        np.testing.assert_array_equal(summary.data, np.asarray(rows)[indices])
        np.testing.assert_allclose(summary.weights, 1 / n, rtol=1e-6)
    assert len(compilations) <= 3


@pytest.mark.usefixtures("cpu")
def test_small_tables_of_any_width_and_length_share_a_program(compilations):
    hj.compress(ROWS, 20)
    compilations.clear()
    hj.compress(np.random.default_rng(0).normal(size=(5000, 7)), 23)
    assert not compilations


class TestVariants(chex.TestCase):
    """Eagerly, a small table is prepared in NumPy. Under jit, all of it is compiled."""

    @chex.variants(with_jit=True, without_jit=True)
    def test_the_summary_is_the_same_under_strict_promotion(self):
        rows = ROWS.astype(np.float32)
        expected = hj.compress(rows, 21, weighting="equal", key=3)
        with jax.numpy_dtype_promotion("strict"):
            found = self.variant(lambda rows: hj.compress(rows, 21, weighting="equal", key=3))(jnp.asarray(rows))
        chex.assert_trees_all_close((found.data, found.indices), (expected.data, expected.indices), rtol=0)
        np.testing.assert_allclose(found.weights, np.full(21, 1 / 21), rtol=1e-6)


def stated_bytes(call):
    """What the refusals say that a call needs: first for its data, then in all."""
    needed, previous = TINY_LIMIT, hj.set_memory_limit(TINY_LIMIT)
    try:
        for _ in range(2):
            with pytest.raises(ValueError, match="GiB") as refusal:
                call()
            needed = float(re.search(r"about (\S+) GiB", str(refusal.value))[1]) * 2**30
            hj.set_memory_limit(1.006 * needed)  # the message has three digits
    finally:
        hj.set_memory_limit(previous)
    return needed


@pytest.mark.parametrize("shape", [(2_000_001, 2), (3000, 1500)], ids=["long", "wide"])
@pytest.mark.usefixtures("cpu")
def test_the_guard_covers_the_compiled_peak(shape):
    def traced():
        return jax.jit(lambda rows: hj.compress(rows, 250).weights).trace(jax.ShapeDtypeStruct(shape, jnp.float32))

    sizes = traced().lower().compile().memory_analysis()
    assert 1 < stated_bytes(traced) / (sizes.temp_size_in_bytes + sizes.argument_size_in_bytes) < 2


@pytest.mark.usefixtures("cpu")
def test_the_guard_covers_the_peak_in_numpy():
    rows = np.random.default_rng(0).normal(size=(50_000, 4))
    hj.compress(rows, 20)
    tracemalloc.start()
    hj.compress(rows, 20)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 1 < stated_bytes(lambda: hj.compress(rows, 20)) / peak < 3
