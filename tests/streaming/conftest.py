import pytest

from herdjax.compression.streams import parcels, reservoir


@pytest.fixture
def short_blocks(monkeypatch):
    """A few thousand rows then go through several rounds of thinning, to samples of a few hundred."""
    monkeypatch.setattr(reservoir, "BLOCK_FLOATS", 2**15)
    monkeypatch.setattr(parcels, "MOST_ROWS", 500)
