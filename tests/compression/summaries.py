"""What the tests of `compress` share."""

import jax
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P


def assert_same(found, expected, shift=0):
    np.testing.assert_array_equal(np.asarray(found.indices) - shift, expected.indices)
    np.testing.assert_allclose(found.weights, expected.weights, atol=1e-6, equal_nan=False)


def sharded(x):
    return jax.device_put(x, NamedSharding(jax.make_mesh((jax.device_count(),), ("rows",)), P("rows")))
