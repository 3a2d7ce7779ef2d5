"""The firmware in virtual time. test_builds.py runs this file again under the sanitisers."""

from collections import Counter

import numpy as np
import pytest

import qiattn
from qiattn import Config, DeviceError, InputError, tile
from qiattn.backends.base import sent_lengths
from qiattn.board.design import CLOCK_MHZ
from qiattn.diagnostics.stimulus import random_config, random_rows
from qiattn.rtos import layout
from qiattn.rtos.layout import Outcome, Policy
from qiattn.rtos.ring import GEOMETRY, Ring, RingFullError
from qiattn.settings import quantise
from qiattn.testbed.traffic import Stream
from qiattn_sim.rtos.system import Mishap, System

LANES = GEOMETRY.lanes
CYCLE_S = 1e-6 / CLOCK_MHZ
model = qiattn.open_backend("model")
SHORT = Stream("short", (128,) * 4, 0).request()
LONG = Stream("long", (16_384,) * 64, 0).request()


class Tile:
    """A random request, which knows its right reply."""

    def __init__(self, rng, rows=12, longest=60):
        self.rows, self.config = (
            random_rows(rng, rng.integers(1, longest, rows)),
            random_config(rng),
        )
        self.lengths = sent_lengths(self.rows)
        self.request = tile.pack(self.rows, self.lengths, quantise(self.config), LANES)

    def check(self, answer):
        assert answer.outcome == Outcome.DONE
        probs, status = tile.unpack(answer.reply, self.lengths, LANES)
        expected = model.run_with_status(self.rows, self.config)
        assert probs.tobytes() == expected.probs[:, : probs.shape[1]].tobytes()
        assert status["steps"].tolist() == abs(expected.steps).tolist()


def drain(system):
    answers = []
    while system.ring.outstanding:
        more = system.run(system.now_s + 5)
        assert more, "a tile was never answered"
        answers += more
    return answers


def wait(system, seconds):
    answers, until = [], system.now_s + seconds
    while more := system.run(until):
        answers += more
    return answers


def assert_works(system):
    sent = Tile(np.random.default_rng(1))
    system.ring.submit(sent.request)
    (answer,) = drain(system)
    sent.check(answer)


def descriptor_words(system, ticket):
    return system.ring.shared["descriptors"][ticket % layout.SLOTS :][:1].view(np.uint32)


def request_words(system, ticket):
    start = system.ring.shared["descriptors"][ticket % layout.SLOTS]["request"]
    return system.memory[start:].view(np.uint16)


@pytest.mark.parametrize("slice_cycles", [1, 100, None])
@pytest.mark.parametrize("policy", Policy)
def test_interleaved_slices_give_exact_replies_and_leave_the_requests(policy, slice_cycles):
    rng, system = np.random.default_rng(0), System(policy=policy, slice_cycles=slice_cycles)
    tiles = [Tile(rng, rng.integers(1, 40), rng.choice([3, 300])) for _ in range(30)]
    for sent in tiles:
        system.ring.submit(sent.request, rng.integers(4), rng.uniform(0.1, 1))
    answers = drain(system)
    for answer in answers:
        sent = tiles[answer.ticket]
        sent.check(answer)
        assert (request_words(system, answer.ticket)[: len(sent.request)] == sent.request).all()
    assert system.ring.shared["resets"] == 0


@pytest.mark.parametrize(
    ("policy", "order"),
    [(Policy.FIFO, [0, 1, 2, 3]), (Policy.PRIORITY, [2, 3, 1, 0]), (Policy.EDF, [3, 1, 2, 0])],
)
def test_each_policy_has_its_order(policy, order):
    system = System(policy=policy, rtl=False)
    system.ring.submit(LONG, 3)
    for tile_class, deadline_s in ((2, 0.2), (1, 0.3), (1, 0.1)):
        system.ring.submit(SHORT, tile_class, deadline_s)
    assert [answer.ticket for answer in drain(system)] == order


def test_an_urgent_tile_waits_for_one_slice_at_most():
    slice_cycles, drain_cycles = 20_000, 3 * 4097 + 1000
    system, waits = System(slice_cycles=slice_cycles), []
    system.ring.submit(LONG, 3)
    for _ in range(5):
        assert wait(system, 23_456 * CYCLE_S) == []
        ticket = system.ring.submit(SHORT)
        (answer,) = system.run(1)
        assert answer.ticket == ticket
        waits.append((answer.started_s - answer.submitted_s) / CYCLE_S)
        assert (answer.finished_s - answer.started_s) / CYCLE_S < drain_cycles + 1000
    assert slice_cycles / 4 < max(waits) < slice_cycles


def test_overload_is_refused_and_what_is_admitted_is_on_time():
    system = System(policy=Policy.FIFO, rtl=False)
    for _ in range(10):
        system.ring.submit(LONG, 1, 0.010)  # each takes 1.9 ms
    answers = sorted(drain(system))
    assert [a.outcome for a in answers] == [Outcome.DONE] * 5 + [Outcome.OVERLOAD] * 5
    assert [a.on_time for a in answers] == [True] * 5 + [False] * 5
    report = system.ring.report(1)
    assert (report.done, report.missed, report.refused) == (5, 0, 5)


def test_the_monitors_histogram_and_misses_match_the_answers():
    system = System(rtl=False)
    system.ring.submit(LONG, 1, 0.003)
    wait(system, 0.001)
    for request in [LONG, *[SHORT] * 40]:
        system.ring.submit(request)
    answers = drain(system)
    latencies = [a.finished_s - a.submitted_s + 1e-12 for a in answers if a.tile_class == 0]
    report = system.ring.report(0)
    assert report.histogram.tolist() == np.histogram(latencies, [*report.edges_s, 99])[0].tolist()
    assert (report.done, report.missed, system.ring.report(1).missed) == (41, 0, 1)


def test_the_warning_comes_before_any_miss_and_clears():
    system = System(rtl=False)

    def run(deadline_s, count):
        for _ in range(count):
            system.ring.submit(LONG, 0, deadline_s)
            drain(system)
        return system.ring.report(0)

    assert not run(0.003, 20).warning
    report = run(0.0022, 10)
    assert (report.warning, report.warnings, report.missed + report.refused) == (True, 1, 0)
    assert not system.ring.report(1).warning
    assert not run(0.003, 400).warning


@pytest.mark.parametrize(
    ("mishap", "resets"),
    [
        (Mishap.LOST_INTERRUPT, 0),
        (Mishap.HANG, 1),
        (Mishap.SEND_ERROR, 1),
        (Mishap.RECEIVE_ERROR, 1),
    ],
)
def test_a_mishap_costs_two_ticks_at_most(mishap, resets):
    system = System()
    system.mishaps = mishap
    assert_works(system)
    assert (system.mishaps, system.ring.shared["resets"]) == (0, resets)
    assert system.now_s < 0.0205


def test_the_c_kernel_stands_in_for_a_dead_core_until_it_returns():
    system = System(slice_cycles=50)
    shared, system.mishaps = system.ring.shared, Mishap.DEAD_CORE
    assert_works(system)
    assert (shared["core_down"], shared["resets"]) == (1, 3)
    system.ring.submit(LONG, 0, 0.010)
    assert [answer.outcome for answer in drain(system)] == [Outcome.OVERLOAD]
    wait(system, 1.1)
    assert_works(system)  # it is tried again, and fails again
    assert (shared["core_down"], shared["resets"]) == (1, 4)
    system.mishaps, in_software = 0, int(shared["software_slices"])
    wait(system, 1.1)
    assert_works(system)
    assert (shared["core_down"], shared["software_slices"]) == (0, in_software)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("request", 0),
        ("request", layout.ARENA_START + 8),
        ("request", 0xFFFF_FFC0),
        ("reply", layout.ARENA_START + 64),
        ("reply", 256 << 20),
        ("request_bytes", 32),
        ("request_bytes", 1028),
        ("request_bytes", 0xFFFF_FFF8),
        ("tile_class", layout.CLASSES),
    ],
)
def test_a_descriptor_with_a_right_sum_is_still_checked(field, value):
    system = System()
    ticket = system.ring.submit(SHORT)
    words = descriptor_words(system, ticket)
    before = words.sum(dtype=np.uint32, keepdims=True)
    system.ring.shared["descriptors"][field][ticket] = value
    words[-1:] += before - words.sum(dtype=np.uint32, keepdims=True)
    assert [answer.outcome for answer in drain(system)] == [Outcome.BAD_DESCRIPTOR]
    assert_works(system)


@pytest.mark.parametrize(
    ("word", "value"),
    [(0, 0), (1, 0x0901), (2, 3), (2, 5), (16, 0), (16, 16_385), (412, 0), (412, 124), (412, 129)],
    ids=["magic", "kind", "fewer", "more", "empty", "long", "last empty", "short", "overrun"],
)
def test_a_bad_tile_never_reaches_the_core(word, value):
    system = System(slice_cycles=40)
    request_words(system, system.ring.submit(SHORT))[word] = value
    assert [answer.outcome for answer in drain(system)] == [Outcome.BAD_TILE]
    assert_works(system)
    assert (system.ring.shared["resets"], system.ring.report(0).failed) == (0, 1)


def test_across_a_thousand_faults_each_tile_is_answered_once():
    rng, system = np.random.default_rng(0), System(slice_cycles=120, region_bytes=1 << 20)
    ring, tiles = system.ring, [Tile(rng) for _ in range(40)]
    kinds = ["full", "corrupt", *list(Mishap)[:4]]
    owed, injected = {}, Counter()

    def submit():
        sent = tiles[rng.integers(len(tiles))]
        ticket = ring.submit(sent.request, rng.integers(layout.CLASSES))
        owed[ticket] = sent
        return ticket

    def settle(answers):
        for answer in answers:
            if sent := owed.pop(answer.ticket):
                sent.check(answer)
            else:
                assert answer.outcome == Outcome.BAD_DESCRIPTOR

    def run(seconds):
        until = system.now_s + seconds
        while answers := system.run(until):
            settle(answers)

    for _ in range(1000):
        kind = kinds[rng.choice(len(kinds), p=[0.02, 0.18, 0.2, 0.2, 0.2, 0.2])]
        injected[kind] += 1
        while ring.outstanding > 8:
            run(0.001)
        submit()
        run(rng.uniform(0, 15e-6))  # so that the fault comes at any point of a tile
        if kind == "full":
            while ring.outstanding < layout.SLOTS:
                submit()
            with pytest.raises(RingFullError):
                submit()
        elif kind == "corrupt":
            ticket = submit()
            descriptor_words(system, ticket)[rng.integers(10)] ^= np.uint32(1 << rng.integers(32))
            owed[ticket] = None
        else:
            system.mishaps |= kind
            while system.mishaps:
                if not ring.outstanding:
                    submit()
                run(0.1 if ring.shared["core_down"] else 20e-6)
    run(5)
    assert owed == {}
    assert ring.shared["answered"] == ring.shared["submitted"]
    assert len(injected) == len(kinds)
    assert ring.shared["resets"] > 500
    assert ring.shared["software_slices"] > 0


def test_a_wild_count_of_descriptors_cannot_overrun_the_answers():
    system = System(rtl=False)
    system.ring.shared["submitted"] = 1 << 31
    with pytest.raises(DeviceError, match="another client"):
        system.run(1)
    system._native.host_run(10**12)
    assert system.ring.shared["answered"] <= layout.SLOTS


def test_the_ring_refuses_what_it_cannot_take():
    system = System(region_bytes=layout.ARENA_START + 5000)
    ring = system.ring
    for arguments, message in [
        ((LONG,), "the arena has 5000"),
        ((SHORT[:-4],), "do not add up"),
        ((SHORT, 4), "tile_class must be 0 to 3"),
        ((SHORT, 0, float("nan")), "deadline_s must be"),
    ]:
        with pytest.raises(InputError, match=message):
            ring.submit(*arguments)
    ring.submit(SHORT), ring.submit(SHORT)
    with pytest.raises(RingFullError, match="arena"):
        ring.submit(SHORT)
    with pytest.raises(DeviceError, match="earlier client"):
        Ring(system.memory, clock=int, doorbell=int)
    with pytest.raises(DeviceError, match="not running"):
        Ring(np.zeros(1 << 16, np.uint8), clock=int, doorbell=int)
    assert len(drain(system)) == 2
    assert_works(system)


def test_the_backend_outlives_an_abandoned_call():
    backend, rows = qiattn.open_backend("rtos"), np.arange(600.0).reshape(20, 30) % 7
    backend.tile_logits = 100
    backend.system.ring.submit(SHORT)
    backend.system.mishaps = Mishap.HANG
    assert backend.run(rows, Config.paper()).tobytes() == model.run(rows, Config.paper()).tobytes()


@pytest.mark.parametrize("prescale", [1, 2])
def test_deadlines_are_in_true_seconds_whatever_the_timers_prescaler(prescale):
    system = System(rtl=False, timer_prescale=prescale)
    for deadline_s in (0.0015, 0.0025):  # it takes 1.9 ms
        system.ring.submit(LONG, 0, deadline_s)
    refused, done = sorted(drain(system))
    assert (refused.outcome, done.on_time) == (Outcome.OVERLOAD, True)
    assert done.finished_s == pytest.approx(system.now_s, rel=0.01)
