"""Figures in virtual time, which are exact. benchmarks/scheduling.py has the full study."""

import numpy as np
import pytest

from qiattn.board.design import CLOCK_MHZ
from qiattn.rtos.layout import Policy
from qiattn.testbed.traffic import (
    MIX,
    STEP_CACHE_BYTES,
    STEP_MIX,
    Schedule,
    Stream,
    bursty_schedule,
    play,
    throughput_lost,
    violation_rates,
)
from qiattn_sim.rtos.system import System

SMALL_MIX = (
    Stream("tiny", (128,) * 12, 0, share=0.03),
    Stream("decode", (1024,) * 32, 1, share=0.27),
    Stream("causal", tuple(range(1, 700)), 2, share=0.2),
    Stream("long", (16_384,) * 40, 3, share=0.5),
)


@pytest.mark.parametrize("order", [[1] * 8, [3, 1, 1], [0, 3, 3], [1, 0, 1], [2, 2, 1], [3, 2, 3]])
def test_the_formula_follows_the_rtl_tile_by_tile(order):
    schedule = Schedule(np.zeros(len(order)), np.array(order))
    formula, rtl = (
        play(System(policy=Policy.FIFO, rtl=rtl), SMALL_MIX, schedule) for rtl in (False, True)
    )
    assert formula == pytest.approx(rtl, rel=0.01)


@pytest.mark.parametrize("policy", [Policy.FIFO, Policy.PRIORITY])
def test_the_formula_keeps_time_with_the_rtl_in_traffic(policy):
    schedule = bursty_schedule(SMALL_MIX, 300, 0.8, CLOCK_MHZ)
    formula, rtl = (
        play(System(policy=policy, rtl=rtl), SMALL_MIX, schedule) for rtl in (False, True)
    )
    # A microsecond decides whether a tile just makes a slice boundary, or waits for the next.
    for index in range(len(SMALL_MIX)):
        own = schedule.streams == index
        assert formula[own].mean() == pytest.approx(rtl[own].mean(), rel=0.1)


def test_priority_spares_the_urgent_class_at_high_load():
    schedule = bursty_schedule(MIX, 10_000, 0.9, CLOCK_MHZ)
    fifo, priority = (
        violation_rates(MIX, schedule, play(System(policy=policy, rtl=False), MIX, schedule))
        for policy in (Policy.FIFO, Policy.PRIORITY)
    )
    assert fifo[0] > max(10 * priority[0], 0.1)


def test_the_tasks_cost_the_core_under_one_percent():
    assert 0 < throughput_lost(MIX, bursty_schedule(MIX, 100, 1, CLOCK_MHZ).streams) < 0.01


def test_a_run_repeats_exactly():
    schedule = bursty_schedule(MIX, 300, 1.2, CLOCK_MHZ)
    first, second = (play(System(rtl=False), MIX, schedule) for _ in range(2))
    assert first.tolist() == second.tolist()


def test_small_tiles_cost_the_core_under_a_quarter():
    assert 0 < throughput_lost(SMALL_MIX[:1], np.zeros(250, int)) < 0.25


def test_priority_spares_urgent_steps_at_high_load():
    def urgent_rate(policy):
        system = System(policy=policy, rtl=False, cache_bytes=STEP_CACHE_BYTES)
        rate = violation_rates(STEP_MIX, schedule, play(system, STEP_MIX, schedule))[0]
        assert system.ring.shared["answered"] == system.ring.shared["submitted"]
        return rate

    schedule = bursty_schedule(STEP_MIX, 3000, 0.9, CLOCK_MHZ)
    assert urgent_rate(Policy.FIFO) > max(10 * urgent_rate(Policy.PRIORITY), 0.1)
