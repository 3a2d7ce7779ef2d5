"""The driver on the real pynq package and a simulated board. test_board.py runs these in .board."""

import gc
import importlib.util
import sys
import time

import numpy as np
import pynq
import pytest

import qiattn
from qiattn import Config, DeviceError, InputError, registers, tile
from qiattn.backends.tiled import Job
from qiattn.board import design
from qiattn.board.buffers import LARGEST_WORDS
from qiattn.diagnostics.stimulus import random_config, random_rows
from qiattn.engine import registers as engine_registers
from qiattn.settings import quantise
from qiattn_sim.board.device import SimulatedBoard, write_overlay
from qiattn_sim.board.dma import Mishap
from qiattn_sim.core import SimulatedCore

LANES = design.LANES
model = qiattn.open_backend("model")


@pytest.fixture
def bit(tmp_path):
    return write_overlay(tmp_path)


@pytest.fixture
def board(bit, monkeypatch):
    monkeypatch.setenv("QIATTN_OVERLAY", str(bit))
    board = SimulatedBoard()
    board.plug_in()
    return board


@pytest.fixture
def backend(board):
    with qiattn.open_backend("pynq") as opened:
        yield opened


def logits(*shape, seed=0):
    return (np.random.default_rng(seed).normal(size=shape) * 3).astype(np.float16)


def job_for(rows):
    lengths = np.full(len(rows), rows.shape[1])
    request = tile.pack(rows, lengths, quantise(Config()), LANES)
    return Job(request, tile.reply_words(lengths, LANES), 10_000)


def assert_answers(reply, rows):
    probs, _ = tile.unpack(reply, np.full(len(rows), rows.shape[1]), LANES)
    assert probs.tobytes() == model.run(rows).tobytes()


def assert_works(backend, rows=None, config=Config()):
    rows = logits(5, 33, seed=9) if rows is None else rows
    got, expected = backend.run_with_status(rows, config), model.run_with_status(rows, config)
    assert got.probs.tobytes() == expected.probs.tobytes()
    assert got.steps.tolist() == expected.steps.tolist()


def test_the_environment_is_like_the_boards():
    assert (sys.version_info[:2], np.__version__, pynq.__version__) == ((3, 10), "1.21.6", "3.1.2")
    assert importlib.util.find_spec("torch") is None


def test_random_rows_and_settings(backend):
    rng = np.random.default_rng(0)
    for longest in [4, 40, 400, 4000, backend.max_row] * 3:
        assert_works(backend, random_rows(rng, rng.integers(1, longest + 1, 9)), random_config(rng))
    assert backend.clock_mhz == pytest.approx(1000 / 7)


def test_memory_stays_bounded_however_large_the_input(board):
    board.memory.capacity = 6_000_000
    with qiattn.open_backend("pynq") as backend:
        allocations = board.memory.allocations
        assert_works(backend, logits(200, 16_000))  # 6.4 MB each way
        assert board.memory.allocations == allocations
    assert board.memory.used == 0


def test_the_largest_tile_fits(backend):
    rows = logits(217, 2412)
    assert len(job_for(rows).request) == LARGEST_WORDS
    assert_works(backend, rows)


@pytest.mark.parametrize("tiles", [1, 10])
def test_a_tile_takes_three_register_accesses(board, backend, tiles):
    before = board.accesses
    assert len(list(backend.exchange([job_for(logits(4, 50))] * tiles))) == tiles
    assert board.accesses - before == 3 * tiles


def test_the_processor_works_while_a_tile_runs(board, backend):
    inputs = [logits(20, 100, seed=seed) for seed in range(4)]
    while_packing, while_reading = [], []

    def jobs():
        for rows in inputs:
            while_packing.append(board.dma.busy)
            yield job_for(rows)

    for rows, reply in zip(inputs, backend.exchange(jobs()), strict=True):
        while_reading.append(board.dma.busy)
        assert_answers(reply, rows)
    assert while_packing == while_reading[::-1] == [False, True, True, True]


@pytest.mark.parametrize(
    ("mishap", "message"),
    [
        (Mishap.SILENCE, "did not answer within 0.10 s"),
        (Mishap.EARLY_TLAST, "TLAST came before"),
        (Mishap.MISSING_TLAST, "had no TLAST"),
        (Mishap.SHORT_REPLY, "reply has 4152 bytes, not 4160"),
        (Mishap.READ_ERROR, "stopped sending, and reports an error from the memory"),
        (Mishap.WRITE_ERROR, "stopped receiving, and reports an error from the memory"),
    ],
)
@pytest.mark.parametrize("tiles", [1, 3])
def test_a_mishap_is_named_and_the_next_tile_is_right(board, backend, mishap, message, tiles):
    backend.tile_logits = 2080
    board.mishaps.add(mishap)
    with pytest.raises(DeviceError, match=message):
        backend.run(logits(20 * tiles, 100))
    assert_works(backend)


@pytest.mark.parametrize(("cycles", "seconds"), [(3_571_429, "0.20"), (10**30, "2.25")])
def test_the_timeout_follows_the_cycles_up_to_a_limit(board, backend, cycles, seconds):
    board.mishaps.add(Mishap.SILENCE)
    with pytest.raises(DeviceError, match=f"within {seconds} s"):
        list(backend.exchange([job_for(logits(1, 8))._replace(cycles=cycles)]))


def test_a_reset_that_never_ends_is_an_error(board, backend):
    board.mishaps |= {Mishap.WRITE_ERROR, Mishap.STUCK_RESET}
    for message in ("stopped receiving", "does not come out of reset"):
        with pytest.raises(DeviceError, match=message):
            backend.run([0, 1])
    board.mishaps.clear()
    assert_works(backend)


@pytest.mark.parametrize(
    "request_words",
    [np.zeros(size, np.uint16) for size in (0, 21, LARGEST_WORDS + LANES)]
    + [np.zeros(24, np.float32), np.zeros((4, 8), np.uint16)],
)
def test_a_request_that_cannot_be_sent_fails_in_its_turn(backend, request_words):
    rows = logits(3, 9)
    replies = backend.exchange([job_for(rows), Job(request_words, 8, 100)])
    assert_answers(next(replies), rows)
    with pytest.raises(DeviceError, match="a request must be"):
        next(replies)
    assert_works(backend)


def test_a_reply_may_outgrow_its_request_up_to_the_largest_buffer(backend, monkeypatch):
    """The core knows only rows, so it is handed these in place of another kind's short request."""
    rows, send = logits(50, 1000), SimulatedCore.send
    job = job_for(rows)
    short = job._replace(request=job.request[:20])
    with monkeypatch.context() as patch:
        patch.setattr(SimulatedCore, "send", lambda core, words, tlast: send(core, job.request))
        assert_answers(next(backend.exchange([short])), rows)
    with pytest.raises(DeviceError, match="a reply must be at most 1048576 bytes"):
        next(backend.exchange([short._replace(reply_words=LARGEST_WORDS + LANES)]))
    assert_works(backend)


def test_two_tiles_in_one_request_leave_no_reply_for_the_next(backend):
    rows, job = logits(3, 9, seed=1), job_for(logits(2, 6))
    replies = backend.exchange([job._replace(request=np.tile(job.request, 2)), job_for(rows)])
    with pytest.raises(DeviceError, match="had no TLAST"):
        assert_answers(next(replies), logits(2, 6))
    assert_answers(next(replies), rows)


def test_damaged_requests_never_harm_the_next(backend):
    rng, job, outcomes = np.random.default_rng(0), job_for(logits(6, 10)), set()
    for _ in range(400):
        request = np.resize(job.request, LANES * rng.choice([rng.integers(1, 60), 28]))
        spots = rng.integers(0, len(request) // LANES, rng.integers(0, 3)) * LANES
        request[spots] = rng.choice([0, 1, 40, 20_000, tile.MAGIC], len(spots))
        try:
            (reply,) = backend.exchange([Job(request, rng.choice([job.reply_words, 4]), 0)])
            outcomes.add(tile.Fault(tile.STATUS.decode(int(reply[-LANES]))["fault"]))
        except DeviceError:
            outcomes.add("raised")
        assert_works(backend)
    assert outcomes == {"raised", *tile.Fault} - {tile.Fault.ABORTED}


def test_an_abandoned_exchange_harms_no_later_one(backend):
    dropped, kept = (backend.exchange([job_for(logits(50, 200))] * 3) for _ in range(2))
    for replies in (dropped, kept):
        assert_answers(next(replies), logits(50, 200))
        assert_works(backend)
    rows = logits(7, 70)
    later = backend.exchange([job_for(rows)] * 2)
    next(later)
    dropped.close()
    with pytest.raises(DeviceError, match="taken over"):
        next(kept)
    assert_answers(next(later), rows)


def test_ctrl_c_while_waiting(board, backend, monkeypatch):
    def interrupt(seconds):
        raise KeyboardInterrupt

    board.mishaps.add(Mishap.SILENCE)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(time, "sleep", interrupt)
        backend.run([0, 1])
    assert_works(backend)


def test_closing_stops_the_dma_and_spares_a_reply_in_use(board, backend):
    rows = logits(50, 200)
    replies = backend.exchange([job_for(rows)] * 3)
    reply = next(replies)
    backend.close()
    assert not board.dma.busy
    for call in (lambda: next(replies), backend.counters):
        with pytest.raises(DeviceError, match="closed"):
            call()
    assert board.memory.used > 0
    assert_answers(reply, rows)
    del reply
    gc.collect()
    assert board.memory.used == 0


def test_a_strided_request_and_numpy_integers(backend):
    rows = logits(3, 9)
    request, words, cycles = job_for(rows)
    (reply,) = backend.exchange([Job(request.repeat(2)[::2], np.int64(words), np.int64(cycles))])
    assert_answers(reply, rows)


@pytest.mark.parametrize("sync", ["flush", "invalidate"])
def test_the_simulation_shows_a_missed_cache_sync(board, backend, sync):
    setattr(board, sync, lambda *arguments: None)
    with pytest.raises((DeviceError, AssertionError)):
        assert_works(backend)


def test_the_simulated_dma_serves_pynqs_own_driver(board, bit):
    overlay, rows = pynq.Overlay(str(bit)), logits(5, 40)
    engine, job = getattr(overlay, design.CORE_DMA.name), job_for(rows)
    request, reply = (pynq.allocate(len(job.request), np.uint16) for _ in range(2))
    request[:] = job.request
    for _ in range(2):
        engine.recvchannel.transfer(reply)
        engine.sendchannel.transfer(request)
        engine.sendchannel.wait()
        engine.recvchannel.wait()
        assert_answers(np.asarray(reply)[: job.reply_words], rows)


@pytest.mark.parametrize(
    ("register", "word", "message"),
    [
        (registers.ID, 0, "no qiattn core .its ID reads 0x00000000"),
        (registers.VERSION, 2 << 16, "version 2, and this driver needs 1"),
        (registers.GEOMETRY, 8 << 16 | 1024, "8 lanes, not 4"),
    ],
)
def test_another_bitstream_is_refused(board, register, word, message):
    board.forced[design.CORE.address + register.offset] = word
    with pytest.raises(DeviceError, match=message):
        qiattn.open_backend("pynq")
    board.forced.clear()
    assert_works(qiattn.open_backend("pynq"))


def test_the_longest_row_is_the_cores(board):
    board.forced[design.CORE.address + registers.GEOMETRY.offset] = LANES << 16 | 100
    with pytest.raises(InputError, match="the limit is 100"):
        qiattn.open_backend("pynq").run(np.zeros(101))


def test_a_stale_hwh_is_refused_before_any_access(board):
    board.cells[design.CORE.name]["phys_addr"] += design.ADDRESS_RANGE
    with pytest.raises(DeviceError, match=f"hwh has no {design.CORE.name} at 0x43C00000"):
        qiattn.open_backend("pynq")
    assert board.accesses == 0


@pytest.mark.parametrize(
    ("parameter", "value", "message"),
    [("c_sg_length_width", "14", "at most 16383 bytes"), ("c_include_sg", "0", "scatter-gather")],
)
def test_an_unfit_dma_is_refused(board, parameter, value, message):
    board.cells[design.ENGINE_DMA.name]["parameters"][parameter] = value
    with pytest.raises(DeviceError, match=message):
        qiattn.open_backend("pynq")


def test_too_little_memory_is_named(board):
    board.memory.capacity = 1_000_000
    with pytest.raises(DeviceError, match=r"5\.6 MB of contiguous memory"):
        qiattn.open_backend("pynq")


def test_the_board_has_one_user_at_a_time(backend):
    with pytest.raises(DeviceError, match="in use"):
        qiattn.open_backend("pynq")
    assert_works(backend)
    backend.close()
    assert_works(qiattn.open_backend("pynq"))


def test_no_board_is_named(board, monkeypatch):
    monkeypatch.delattr(pynq.Device, "_active_device")
    with pytest.raises(DeviceError, match="finds no board"):
        qiattn.open_backend("pynq")


def test_finding_the_overlay(board, bit, monkeypatch):
    monkeypatch.delenv("QIATTN_OVERLAY")
    monkeypatch.chdir(bit.parent)
    qiattn.open_backend("pynq").close()
    with pytest.raises(InputError, match=r"no overlay at other\.bit"):
        qiattn.open_backend("pynq", overlay="other.bit")
    with pytest.raises(InputError, match=r"must be a \.bit"):
        qiattn.open_backend("pynq", overlay="qiattn.hwh")
    bit.with_suffix(".hwh").unlink()
    with pytest.raises(InputError, match=r"qiattn\.hwh is missing"):
        qiattn.open_backend("pynq", overlay=bit)
    bit.unlink()
    with pytest.raises(InputError, match=r"no overlay at qiattn\.bit or build/.*make bitstream"):
        qiattn.open_backend("pynq")


def test_a_rebuilt_overlay_runs_at_its_own_clock(board, bit):
    qiattn.open_backend("pynq").close()
    write_overlay(bit.parent, 100)
    with qiattn.open_backend("pynq") as backend:
        assert backend.clock_mhz == pytest.approx(100)


def test_a_clock_that_is_not_the_hwhs_is_refused(board, bit, monkeypatch):
    qiattn.open_backend("pynq").close()
    write_overlay(bit.parent, 100)
    monkeypatch.setattr("qiattn.board.overlay.clear_global_state", lambda: None)
    with pytest.raises(DeviceError, match=r"at 142\.857 MHz, but it was timed at 100"):
        qiattn.open_backend("pynq")


def test_a_bitstream_with_no_engine_is_refused(board):
    board.forced[design.ENGINE.address + registers.ID.offset] = 0
    with pytest.raises(DeviceError, match="no qiattn engine"):
        qiattn.open_backend("pynq")


KEYS, VALUES = np.random.default_rng(0).standard_normal((2, 2, 130, 64), np.float32)
QUERIES = 3 * KEYS[:, 17]


def filled(backend, capacity=200):
    cache = backend.open_cache(heads=2, width=64, capacity=capacity)
    cache.append(KEYS[:, :-3], VALUES[:, :-3])
    cache.append(KEYS[:, -3:], VALUES[:, -3:])  # these travel with the next step
    return cache


def assert_attends(cache):
    assert cache.attend(QUERIES).tobytes() == filled(model).attend(QUERIES).tobytes()


def test_a_cache_is_modest_buffers_that_are_given_back(board, backend):
    before = board.memory.used
    with backend.open_cache(heads=4, width=128, capacity=16_384) as cache:
        assert board.memory.used - before == cache.nbytes > 19_000_000
        assert max(board.memory.sizes) < 5_000_000
    assert board.memory.used == before
    filled(backend)  # and dropped
    gc.collect()
    assert board.memory.used == before


def test_a_cache_that_does_not_fit_is_refused_with_the_figures(board, backend):
    kept, before = filled(backend), board.memory.used
    free = (board.memory.capacity - before) // 1024 * 1024
    with pytest.raises(InputError, match=f"needs 155,721,728 bytes, and {free:,} are .* cma=288M"):
        backend.open_cache(heads=32, width=128, capacity=16_384)
    assert board.memory.used == before
    assert_attends(kept)


def test_a_new_cache_holds_nothing_of_an_earlier_one(board, backend):
    def stored(cache):
        ((piece, _),) = cache._pieces
        start = backend.engine._held[piece].physical_address
        return start, board.memory.stored[start:][: cache.nbytes].any()

    with filled(backend) as earlier:
        start, is_written = stored(earlier)
    assert is_written
    assert stored(backend.open_cache(heads=2, width=64, capacity=200)) == (start, False)


def test_the_window_is_only_the_cache_in_hand(board, backend):
    first, second = filled(backend), filled(backend, 1000)
    engine = backend._fabric.engine.registers
    for cache in (first, second, first):
        assert_attends(cache)
        ends = [engine_registers.WINDOW_START.offset, engine_registers.WINDOW_STOP.offset]
        assert np.diff([engine.read(offset) for offset in ends]) == cache.nbytes


@pytest.mark.parametrize("mishap", sorted(set(Mishap) - {Mishap.STUCK_RESET}, key=str))
def test_a_step_that_meets_a_mishap_raises_and_can_be_repeated(board, backend, mishap):
    cache, other = filled(backend), filled(backend)
    board.mishaps.add(mishap)
    with pytest.raises(DeviceError):
        cache.attend(QUERIES)
    assert_works(backend)
    assert_attends(cache)
    assert_attends(other)


def test_after_the_overlay_is_reloaded_an_old_handle_raises(board, backend, bit):
    stale = filled(backend)
    pynq.Overlay(str(bit))
    for _ in range(2):
        with pytest.raises(DeviceError, match="the overlay was reloaded or reset: open a new one"):
            stale.attend(QUERIES)
        assert_attends(filled(backend))
    assert_works(backend)


def test_closing_the_backend_frees_its_caches(board, backend):
    cache = filled(backend)
    backend.close()
    assert board.memory.used == 0
    with pytest.raises(DeviceError, match="closed"):
        cache.attend(QUERIES)
