"""Ctrl-C during long eager calls. The signal is sent from the first poll, so nothing here is timed."""

import concurrent.futures
import signal
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from references import rbf

import herdjax as hj
from herdjax.numerics import interrupt
from herdjax.numerics.descent import minimise
from herdjax.numerics.float64 import in_float64

pytestmark = pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="sends a POSIX signal")

LONG = 1e13


class Keyboard:
    def __init__(self):
        self.polls, self.lock, self.pressed = 0, threading.Lock(), True

    def press_at_next_poll(self):
        self.polls, self.pressed = 0, False


@pytest.fixture
def keyboard(monkeypatch, ctrl_c):
    keys, goes_on = Keyboard(), interrupt._goes_on

    def polled(turn):
        with keys.lock:
            keys.polls += 1
            if not keys.pressed:
                keys.pressed = True
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
                assert interrupt._stop.wait(60)
        return goes_on(turn)

    monkeypatch.setattr(interrupt, "_goes_on", polled)
    return keys


def test_a_scan_skips_its_turns_and_then_serves_again(keyboard):
    turns = []

    def step(total, item):
        jax.debug.callback(turns.append, item)
        return total + item, total

    inner = in_float64(lambda items: interrupt.polled_scan(step, jnp.zeros(()), items, LONG))
    sums = in_float64(lambda items: inner(items))
    keyboard.press_at_next_poll()
    with pytest.raises(KeyboardInterrupt):
        sums(np.arange(5.0))
    assert (keyboard.polls, turns) == (1, [])
    total, running = sums(np.arange(5.0))
    assert (total, running.tolist(), len(turns)) == (10, [0, 0, 1, 3, 6], 5)


def test_descent_stops(keyboard):
    descend = in_float64(lambda start: minimise(lambda x: (x**2).sum(), start, lambda x: x, 50, 0.0, cost=LONG)[0])
    keyboard.press_at_next_poll()
    with pytest.raises(KeyboardInterrupt):
        descend(np.ones(2))
    assert keyboard.polls == 1
    np.testing.assert_allclose(descend(np.ones(2)), 0, atol=1e-6)


@pytest.mark.parametrize("devices", [1, 4])
def test_a_pass_over_all_pairs_stops(keyboard, devices):
    sample = hj.Empirical(np.random.default_rng(0).normal(size=(600_000, 1)))
    if devices > 1:
        sample = sample.shard(jax.make_mesh((devices,), ("rows",), devices=jax.devices("cpu")))
    keyboard.press_at_next_poll()
    with pytest.raises(KeyboardInterrupt):
        hj.mmd(hj.RBF(), sample, [0.0])
    assert keyboard.polls <= 2 * devices**2  # at most one for each loop that is left


@pytest.mark.usefixtures("cpu")
def test_polled_sums_and_their_inner_gradients_are_right(keyboard, monkeypatch, wide):
    monkeypatch.setattr(interrupt, "_LONG_WORK", 1e3)
    rows = np.random.default_rng(0).normal(size=(20_011, 1))
    mean = in_float64(lambda x, rows: jax.value_and_grad(lambda x: hj.kernel_mean(hj.RBF(), rows, x).sum())(x))
    value, slope = mean(rows[:100], hj.Empirical(rows))
    values = rbf(rows[:100], rows)
    assert keyboard.polls
    np.testing.assert_allclose(value, values.mean(1).sum(), rtol=1e-12)
    np.testing.assert_allclose(slope[:, 0], (values * (rows.T - rows[:100])).mean(1), rtol=1e-9)


def test_only_long_eager_calls_in_the_main_thread_poll(keyboard):
    @in_float64
    def count(start, work):
        return jax.lax.while_loop(lambda i: (i < 3) & interrupt.poll(work, i, 3), lambda i: i + 1, start)

    def long(start):
        return count(start, int(LONG))

    assert long(0.0) == 3
    assert keyboard.polls
    keyboard.polls = 0
    with concurrent.futures.ThreadPoolExecutor(1) as other:
        assert other.submit(long, 0.0).result() == 3
    assert count(0.0, 1000) == jax.jit(long)(0.0) == jax.vmap(long)(jnp.zeros(1)) == jax.jvp(long, [0.0], [1.0])[0] == 3
    assert not keyboard.polls
