import numpy as np
import pandas as pd
import pytest

import herdjax as hj


def test_a_batch_whose_labels_would_pass_the_memory_limit_is_read_in_parts():
    rows = 60_000
    labels = pd.Categorical(np.arange(rows) * 60 // rows)  # a byte for each row, but 60 columns once encoded
    frame = pd.DataFrame({"x": np.random.default_rng(0).normal(size=rows), "label": labels})
    previous = hj.set_memory_limit(2**26)
    try:
        with pytest.raises(ValueError, match="over the memory limit"):
            hj.compress(frame, 32, effort=0.1)
        summary = hj.compress(iter([frame]), 32, effort=0.1)
    finally:
        hj.set_memory_limit(previous)
    assert summary.average(summary.data["x"]) == pytest.approx(frame["x"].mean(), abs=0.05)
