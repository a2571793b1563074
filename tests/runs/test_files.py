import os
import stat

import numpy as np
import pytest

import herdjax as hj
from herdjax.runs import storage

LINE = hj.Uniform(0, 1)
posix = pytest.mark.skipif(os.name != "posix", reason="uses POSIX permissions and folders")


def test_a_checkpoint_of_pending_points_for_another_measure_is_refused(tmp_path):
    other = hj.Integrator(hj.Uniform(0, 2))
    pending = other.ask(2)
    other.save(tmp_path / "run")
    with pytest.raises(ValueError, match="another measure"):
        hj.integrate(lambda x: 1 / 0, LINE, 2, checkpoint=tmp_path / "run")
    np.testing.assert_array_equal(hj.Integrator.load(tmp_path / "run").pending, pending)


@posix
def test_the_mode_is_kept(tmp_path):
    (tmp_path / "run").touch(0o600)
    hj.Integrator(LINE).save(tmp_path / "run")
    assert stat.S_IMODE((tmp_path / "run").stat().st_mode) == 0o600


@posix
def test_the_home_folder_is_expanded(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    hj.Integrator(LINE).save("~/run")
    hj.Integrator.load("~/run").run(np.sum, 2, checkpoint="~/run")
    assert hj.Integrator.load(tmp_path / "run").n == 2


@posix
def test_the_file_and_then_its_folder_are_synced(tmp_path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append(os.fstat(descriptor).st_ino))
    hj.Integrator(LINE).save(tmp_path / "run")
    assert synced == [(tmp_path / "run").stat().st_ino, tmp_path.stat().st_ino]


def test_a_flipped_bit_is_harmless_or_called_damage(tmp_path):
    path, integrator = tmp_path / "run", hj.Integrator(LINE)
    integrator.tell([0.2, 0.7], np.ones((2, 3000)))  # longer than zipfile reads ahead
    integrator.save(path)
    whole, expected = path.read_bytes(), storage.read(path)
    shape, members = whole.index(b"(2, 3000)"), whole.index(b"PK\x01\x02")
    places = [*range(shape, shape + 9), *range(members, members + 120), *range(len(whole) - 22, len(whole))]
    messages = []
    for place, bit in np.ndindex(len(places), 8):
        flipped = bytearray(whole)
        flipped[places[place]] ^= 1 << bit
        path.write_bytes(flipped)
        try:
            np.testing.assert_equal(storage.read(path), expected)
        except ValueError as error:
            messages.append(str(error))
    assert messages
    assert all("is damaged" in message for message in messages)


def test_the_memory_check_counts_the_outputs_and_keeps_the_first(tmp_path):
    previous = hj.set_memory_limit(2**24)
    try:
        with pytest.raises(ValueError, match="64 values of 10000 outputs") as caught:
            hj.integrate(lambda x: np.full(10_000, x), LINE, 64, checkpoint=tmp_path / "run")
        with pytest.raises(ValueError, match="memory limit"):
            caught.value.integrator.ask()
    finally:
        hj.set_memory_limit(previous)
    assert caught.value.integrator.n == hj.Integrator.load(tmp_path / "run").n == 1
