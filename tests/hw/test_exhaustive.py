"""Every binary16 pattern in, and every binary16 probability out, through the whole core."""

import numpy as np
import pytest

import qiattn
from qiattn import Config, fixed, tile
from qiattn.backends.tiled import Job
from qiattn.formats import HALF_ONE
from qiattn.latency import serial_cycles
from qiattn.settings import quantise

EVERY_HALF = np.arange(1 << 16, dtype=np.uint16).view(np.float16)


def through_the_core(rows, config):
    """Round the backend's checks, which would refuse NaN and +inf."""
    backend, settings = qiattn.open_backend("rtl"), quantise(config)
    lengths = np.full(len(rows), rows.shape[1])
    request = tile.pack(rows, lengths, settings, 8)
    job = Job(request, tile.reply_words(lengths, 8), serial_cycles(lengths, settings.steps))
    probs, status = tile.unpack(next(backend.exchange([job])), lengths, 8)
    np.testing.assert_array_equal(probs.view(np.uint16), fixed.run(rows, settings)[0].view("u2"))
    return probs, status


@pytest.mark.parametrize("above", [0.5, 6, 1024])
def test_every_pattern_as_a_logit_and_as_a_maximum(above):
    # One step gives every live position some mass, so the output shows the mask test too.
    with np.errstate(over="ignore", invalid="ignore"):
        wide = EVERY_HALF.astype(np.float32)
        rows = np.stack([wide, wide + above, wide - above, 0 * wide - 2], 1).astype(np.float16)
    rows[:, 0] = EVERY_HALF
    _, status = through_the_core(rows, Config.paper(iterations=1))
    np.testing.assert_array_equal(status["bad_logit"], ~(rows < np.inf).all(axis=1))


def test_every_gap_through_the_exponential():
    # A maximum in steps of 2^-13, less a logit in steps of 2^-6, makes each gap below 32 once.
    rows = np.tile(-np.arange(2049) / 64, (128, 1))
    rows[:, 0] = np.arange(128) / 8192
    through_the_core(rows.astype(np.float16), Config.paper(iterations=2, threshold=0.01))


def test_every_probability_comes_out():
    rng = np.random.default_rng(0)
    rows = -rng.uniform(0, 18, (100_000, 3)).astype(np.float16)
    probs, _ = through_the_core(rows, Config(iterations=0))
    missing = set(range(HALF_ONE + 1)) - set(probs.view(np.uint16).ravel().tolist())
    assert len(missing) < HALF_ONE // 100
    assert not missing & {*range(1025), HALF_ONE}  # zero, each subnormal, and one
