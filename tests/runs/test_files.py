import errno
import io
import os
import stat
from pathlib import Path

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
    whole, expected = path.read_bytes(), storage.read(path, storage.INTEGRATOR)
    shape, members = whole.index(b"(2, 3000)"), whole.index(b"PK\x01\x02")
    places = [*range(shape, shape + 9), *range(members, members + 120), *range(len(whole) - 22, len(whole))]
    messages = []
    for place, bit in np.ndindex(len(places), 8):
        flipped = bytearray(whole)
        flipped[places[place]] ^= 1 << bit
        path.write_bytes(flipped)
        try:
            np.testing.assert_equal(storage.read(path, storage.INTEGRATOR), expected)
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


def test_a_share_that_refuses_permissions_and_syncing_a_folder(tmp_path, monkeypatch):
    def refuse(*args, **options):
        raise OSError(errno.ENOTSUP, "Operation not supported")

    monkeypatch.setattr(os, "chmod", refuse)
    monkeypatch.setattr(os, "fsync", lambda descriptor: stat.S_ISDIR(os.fstat(descriptor).st_mode) and refuse())
    hj.integrate(np.sum, LINE, 3, checkpoint=tmp_path / "run")
    assert hj.Integrator.load(tmp_path / "run").n == 3


@pytest.mark.parametrize("method", ["replace", "open"])
def test_a_file_that_is_busy_for_a_moment_as_on_windows(tmp_path, monkeypatch, method):
    real, refusals = getattr(Path, method), []

    def busy(path, *args):
        if refusals and "run" in (path.name, getattr(args[0], "name", "")):
            raise refusals.pop()
        return real(path, *args)

    monkeypatch.setattr(Path, method, busy)
    hj.integrate(lambda x: refusals.extend([PermissionError()] * 2) or 1.0, LINE, 2, checkpoint=tmp_path / "run")
    assert (hj.Integrator.load(tmp_path / "run").n, refusals) == (2, [])


def test_a_run_removes_what_a_killed_save_left_of_its_own_file(tmp_path):
    own, others = (tmp_path / f".{name}.{32 * 'a'}.partial" for name in ("run[1]", "run[1].old"))
    own.touch(), others.touch()
    hj.integrate(np.sum, LINE, 1, checkpoint=tmp_path / "run[1]")
    assert list(tmp_path.glob(".*.partial")) == [others]


def test_an_io_error_is_not_called_damage(tmp_path, monkeypatch):
    class Failing(io.BytesIO):
        def read(self, size=-1):
            if not 0 < size < 16:
                raise OSError(errno.EIO, "Input/output error")
            return super().read(size)

    hj.Integrator(LINE).save(tmp_path / "run")
    contents = (tmp_path / "run").read_bytes()
    monkeypatch.setattr(Path, "open", lambda *args: Failing(contents))
    with pytest.raises(OSError, match="Input/output"):
        hj.Integrator.load(tmp_path / "run")


def test_a_checkpoint_that_nobody_else_touches_is_never_loaded(tmp_path, monkeypatch):
    monkeypatch.delattr(np, "load")
    assert hj.integrate(np.sum, LINE, 3, checkpoint=tmp_path / "run").integrator.n == 3


def test_a_change_that_keeps_the_size_and_time_of_a_checkpoint_is_seen(tmp_path):
    path, study = tmp_path / "run", hj.Integrator(LINE)
    second = study.ask(2)[1]

    def elsewhere(x):
        if not study.n:
            before, other = path.stat(), hj.Integrator.load(path)
            other.fail(second), other.save(path)
            os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        return 1.0

    study.run(elsewhere, 2, checkpoint=path)
    np.testing.assert_array_equal(study.failed, [second])
