"""The firmware in front of the engine. test_builds.py runs this again under the sanitisers."""

from collections import Counter

import numpy as np
import pytest

import qiattn
from qiattn import DeviceError, InputError, tile
from qiattn.board.design import CLOCK_MHZ
from qiattn.engine import tiles
from qiattn.rtos import layout
from qiattn.rtos.layout import Outcome, Policy
from qiattn.rtos.ring import job_for
from qiattn.testbed.traffic import STEP_CACHE_BYTES, EngineStream, Stream
from qiattn_sim import trials
from qiattn_sim.rtos.system import Mishap, System
from qiattn_sim.trials import Scene

ROWS = Stream("rows", (128,) * 4, 0).request()
SCENES = [
    Scene(130, heads=3, group=2, new=3),
    Scene(70, width=96, heads=2, group=5, new=0),
    Scene(200, width=128, heads=4, level=0),
]


def board(**options):
    return System(region_bytes=32 << 20, cache_bytes=STEP_CACHE_BYTES, **options)


def drain(system):
    answers = []
    while system.ring.outstanding:
        more = system.run(system.now_s + 5)
        assert more, "a tile was never answered"
        answers += more
    return answers


class Placed:
    """A trial whose cache is at one of many places in the engine's memory."""

    def __init__(self, system, trial, place=0):
        start, size = place << 19, len(trial.before)
        self.trial, self.cache = trial, system.ring.cache_memory[start : start + size]
        self.cache[:] = trial.before
        self.request = tiles.placed(trial.request, system.ring.cache_address + start, size)

    def check(self, answer):
        assert answer.outcome == Outcome.DONE
        assert answer.reply.tobytes() == self.trial.reply.tobytes()
        assert self.cache.tobytes() == self.trial.after.tobytes()


@pytest.fixture(scope="module")
def every_trial():
    played = [trials.play(scene, np.random.default_rng(0)) for scene in SCENES]
    return [trial for each in played for trial in (*each.stores, *each.steps, each.load)]


@pytest.fixture(scope="module")
def step():
    return trials.play(SCENES[0], np.random.default_rng(0)).steps[0]


def assert_works(system, trial):
    sent = Placed(system, trial)
    system.ring.submit(sent.request)
    (answer,) = drain(system)
    sent.check(answer)


@pytest.mark.parametrize("slice_cycles", [1, 300, 9000, None])
def test_slices_of_any_size_give_exact_replies_and_caches(every_trial, slice_cycles):
    rng, system = np.random.default_rng(0), board(slice_cycles=slice_cycles)
    owed = {}
    for place, trial in enumerate(every_trial):
        sent = Placed(system, trial, place)
        owed[system.ring.submit(sent.request, rng.integers(4))] = sent
        system.ring.submit(ROWS, rng.integers(4))
    for answer in drain(system):
        assert answer.outcome == Outcome.DONE
        if answer.ticket in owed:
            owed.pop(answer.ticket).check(answer)
    assert (owed, system.ring.shared["resets"]) == ({}, 0)


@pytest.mark.parametrize(
    "long",
    [EngineStream("step", 1024, 3, heads=32), EngineStream("upload", 1024, 3, pages=10)],
    ids=lambda stream: stream.name,
)
def test_an_urgent_step_waits_for_one_slice_at_most(long):
    slice_cycles, waits = 40_000, []
    system = board(slice_cycles=slice_cycles)
    urgent = EngineStream("urgent", 64, 0, heads=1).request(system.ring.cache_address)
    request = long.request(system.ring.cache_address)
    assert job_for(request).cycles > 2 * slice_cycles
    for _ in range(4):
        system.ring.submit(request, 3)
    assert system.run(system.now_s + 400e-6) == []  # the intake reads their first slices
    for _ in range(5):
        until_s = system.now_s + 7_000e-6 / CLOCK_MHZ
        while system.run(until_s):
            pass
        ticket = system.ring.submit(urgent)
        while not (own := [each for each in system.run(1) if each.ticket == ticket]):
            pass
        waits.append((own[0].started_s - own[0].submitted_s) * 1e6 * CLOCK_MHZ)
    assert 1000 < max(waits) < slice_cycles


def test_steps_are_admitted_by_their_worst_case():
    system = board(policy=Policy.FIFO, rtl=False)
    request = EngineStream("long", 16_384, 0).request(system.ring.cache_address)
    worst_s = job_for(request).cycles / (1e6 * CLOCK_MHZ)
    for _ in range(5):
        system.ring.submit(request, 0, 3.5 * worst_s)
    answers = sorted(drain(system))
    assert [answer.outcome for answer in answers] == [Outcome.DONE] * 3 + [Outcome.OVERLOAD] * 2
    assert all(answer.on_time for answer in answers[:3])


def test_a_dead_engine_gives_errors_and_stops_no_rows_until_it_returns(step):
    system = board(slice_cycles=300)
    shared, system.mishaps = system.ring.shared, Mishap.DEAD_ENGINE
    for request in (Placed(system, step).request, ROWS) * 2:
        system.ring.submit(request)
    assert [a.outcome for a in sorted(drain(system))] == [Outcome.ENGINE_DOWN, Outcome.DONE] * 2
    assert (shared["engine_down"], shared["core_down"], shared["software_slices"]) == (1, 0, 0)
    system.mishaps = 0
    system.run(system.now_s + 1.1)
    assert_works(system, step)
    assert shared["engine_down"] == 0


def test_a_dead_core_stops_no_steps(step):
    system = board()
    system.mishaps = Mishap.DEAD_CORE
    system.ring.submit(ROWS)
    drain(system)
    assert system.ring.shared["core_down"] == 1
    assert_works(system, step)


def altered(request, **fields):
    header = tiles.HEADER.decode(tile.header_of(request.data.cast("B"))) | fields
    return np.frombuffer(tiles.HEADER.encode(**header).to_bytes(32, "little"), "<u2")


@pytest.mark.parametrize("slice_cycles", [100, None])
@pytest.mark.parametrize(
    "fields",
    [
        {"base": 0x1000_0000},
        {"base": 0xFFFF_FF80},
        {"size": STEP_CACHE_BYTES + 128},
        {"size": 128},
        {"width": 80},
        {"group": 0},
        {"heads": 0},
        {"heads": 2},
        {"writes": 1},
        {"writes": 1000},
        {"tokens": 131},
        {"magic": 0},
        "a write past the cache",
        "a write of no beats",
    ],
    ids=str,
)
def test_a_bad_step_is_refused_and_harms_nothing(step, fields, slice_cycles):
    system = board(slice_cycles=slice_cycles)
    request = Placed(system, step).request
    ticket = system.ring.submit(request)
    words = system.memory[system.ring.shared["descriptors"][ticket]["request"] :].view("<u2")
    if fields == "a write past the cache":
        words[17] = 0x100
    elif fields == "a write of no beats":
        words[18] = 0
    else:
        words[:16] = altered(request, **fields)
    assert [answer.outcome for answer in drain(system)] == [Outcome.BAD_TILE]
    assert not system.ring.cache_memory[len(step.before) :].any()
    assert_works(system, step)
    assert system.ring.shared["resets"] == 0


def test_across_five_hundred_faults_each_step_is_answered_once(every_trial):
    rng, system = np.random.default_rng(0), board(slice_cycles=1500)
    small = [trial for trial in every_trial if trial.request.nbytes < 20_000]
    ring, owed, outcomes = system.ring, {}, Counter()

    def submit():
        place = min(set(range(20)) - {place for place, _ in owed.values()})
        sent = Placed(system, small[rng.integers(len(small))], place)
        owed[ring.submit(sent.request, rng.integers(layout.CLASSES))] = place, sent

    def run(seconds):
        until = system.now_s + seconds
        while answers := system.run(until):
            for answer in answers:
                outcomes[answer.outcome] += 1
                _, sent = owed.pop(answer.ticket)
                if answer.outcome != Outcome.ENGINE_DOWN:
                    sent.check(answer)

    for _ in range(500):
        while ring.outstanding > 3:
            run(20e-6)
        submit()
        run(rng.uniform(0, 40e-6))  # so that the fault comes at any point of a tile
        system.mishaps |= list(Mishap)[rng.integers(4)]
        while system.mishaps:
            if not ring.outstanding:
                submit()
            run(0.5 if ring.shared["engine_down"] else 200e-6)
    run(5)
    assert owed == {}
    assert ring.shared["answered"] == ring.shared["submitted"]
    assert ring.shared["resets"] > 300
    assert outcomes[Outcome.DONE] > 400


def test_without_memory_for_caches_a_step_is_refused():
    system = System(rtl=False)
    system.ring.submit(EngineStream("any", 64, 0).request(system.ring.cache_address))
    assert [answer.outcome for answer in drain(system)] == [Outcome.BAD_TILE]
    assert system.ring.shared["engine_down"] == 1


def test_the_backend_refuses_a_cache_that_does_not_fit_and_notices_a_restart():
    backend, ones = qiattn.open_backend("rtos"), np.ones((1, 1, 8))
    with pytest.raises(InputError, match=r"needs 311,443,456 bytes, and 268,435,456 are free"):
        backend.open_cache(heads=64, width=128, capacity=16_384)
    cache = backend.open_cache(heads=1, width=8, capacity=4)
    cache.append(ones, ones)
    backend.system.ring.shared["started_at"] += 1
    with pytest.raises(DeviceError, match="the firmware has restarted"):
        cache.attend(ones[0])
