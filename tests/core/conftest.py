import jax
import pytest


@pytest.fixture(autouse=True)
def strict_broadcasting():
    with jax.numpy_rank_promotion("raise"):
        yield
