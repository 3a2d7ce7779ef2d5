"""The Verilated engine against its model, on contexts that are too long for cocotb.

The checker also holds each tile to its bound on cycles, to the bytes that it should read, and to
leaving the rest of memory alone.
"""

import numpy as np
import pytest

from qiattn import Config
from qiattn.engine import formats as f
from qiattn.engine import latency
from qiattn.errors import DeviceError
from qiattn_sim import soak, trials
from qiattn_sim.checker import ABORTS, Checker, bound
from qiattn_sim.engine import Timing
from qiattn_sim.trials import DATA, PLACINGS, Scene, play

PLAIN = (Config(),)


@pytest.fixture(scope="module")
def checker():
    return Checker(np.random.default_rng(0))


@pytest.fixture
def rng():
    return np.random.default_rng(1)


@pytest.mark.parametrize("width", f.WIDTHS)
@pytest.mark.parametrize("data", DATA)
def test_every_kind_of_data(checker, rng, data, width):
    checker.run_all(play(Scene(400, width, heads=2, group=5, data=data), rng))


@pytest.mark.parametrize("group", range(1, f.MOST_GROUP + 1))
def test_every_group_around_page_edges(checker, rng, group):
    for turn, tokens in enumerate([1, 2, 63, 64, 65, 127, 128, 129, 191, 192, 193, 194], group):
        scene = Scene(tokens, f.WIDTHS[turn % 3], group=group, level=[0, 2, 200, 20][turn % 4])
        checker.run_all(play(scene, rng))


@pytest.mark.parametrize(("tokens", "width", "group"), [(16_384, 64, 8), (16_383, 128, 1)])
def test_the_longest_context(checker, rng, tokens, width, group):
    for step in play(Scene(tokens, width, heads=2, group=group, level=20), rng).steps:
        checker.run(step)


def test_a_short_step_ignores_the_scores_that_a_long_doubtful_one_left(checker, rng):
    for scene in (Scene(2000, group=8, data="doubtful"), Scene(130, group=3), Scene(1, group=8)):
        checker.run(play(scene, rng).steps[0])


def test_a_saturated_step_says_so_and_is_asked_again(checker, rng):
    played = play(Scene(200, group=2, data="saturating"), rng)
    assert len(played.steps) > 1
    checker.run_all(played)


@pytest.mark.parametrize("placing", PLACINGS)
@pytest.mark.parametrize(("width", "group"), [(64, 8), (96, 1)])
def test_the_bound_holds_wherever_the_fetched_tokens_lie(checker, rng, placing, width, group):
    (step,) = play(Scene(3000, width, group=group, data=placing), rng).steps
    assert checker.run(step) <= bound(step) <= latency.tile_cycles(step.request)


@pytest.mark.parametrize("placing", ["a tenth", "all"])
@pytest.mark.parametrize(("width", "group"), [(64, 3), (64, 8), (96, 1), (128, 4)])
def test_the_bound_is_within_a_tenth_on_long_steps(checker, rng, placing, width, group):
    (step,) = play(Scene(8192, width, group=group, data=placing, configs=PLAIN), rng).steps
    assert bound(step) <= 1.1 * checker.run(step)


@pytest.mark.parametrize("timing", [Timing(1, 16, 16), Timing(300, 16, 16), Timing(20, 1, 2)])
def test_other_memory_gives_the_same_bits(checker, rng, timing):
    checker.run_all(play(Scene(700, 96, heads=2, group=6, level=30), rng), timing)


@pytest.mark.parametrize("how", ABORTS)
def test_a_step_that_is_given_up_at_any_moment_spoils_nothing(checker, rng, how):
    (step,) = play(Scene(384, heads=2, group=5, level=30, configs=PLAIN), rng).steps
    short = play(Scene(66), rng).steps[0]
    moments = np.geomspace(3, checker.run(step) - 30, 25) * rng.uniform(0.9, 1, 25) + 1
    for moment in moments.astype(int).tolist():
        assert checker.abort(step, moment, how)
        checker.run(short)


def test_the_checker_sees_a_wrong_bit_in_a_reply_or_in_memory(rng):
    checker, step = Checker(rng, 1 << 20), play(Scene(5), rng).steps[0]
    with pytest.raises(DeviceError, match="the reply"):
        checker.run(step._replace(reply=step.reply ^ (np.arange(len(step.reply)) == 3)))
    checker.engine.memory[-1] ^= 1
    with pytest.raises(DeviceError, match="memory"):
        checker.run(trials.load(step, 0, 128))


def test_a_short_soak():
    assert "every bit equals" in soak.soak_engine(cycles=300_000, seed=0)
