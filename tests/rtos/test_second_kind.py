"""The ring and the tasks take a reply's size from the kind of tile."""

from pathlib import Path

import numpy as np
import pytest

import second_kind
from qiattn.rtos import layout
from qiattn.rtos.layout import Outcome
from qiattn_sim.rtos import build, timing
from qiattn_sim.rtos.system import Mishap, System
from second_kind import LANES

each_size = pytest.mark.parametrize(("taken", "given"), [(1, 9), (9, 2)], ids=["longer", "shorter"])


@pytest.fixture
def board(monkeypatch):
    def time_tile(address, size, found):
        found.contents[:] = 100, 100, 100, 0

    second_kind.install(monkeypatch)
    sources = [path for path in build._FIRMWARE if path.name != "kinds.c"]
    monkeypatch.setattr(build, "_FIRMWARE", [*sources, Path(__file__).with_name("second_kind.c")])
    monkeypatch.setattr(timing, "FOR_THE_CORE", timing.LookUp(time_tile))
    return System(rtl=False, region_bytes=layout.ARENA_START + 40_000)


def answers_to(board, *requests):
    answers = []
    for request in requests:
        board.ring.submit(request)
    for _ in requests:
        answers += board.run(board.now_s + 1)
    assert len(answers) == len(requests)
    return answers


@each_size
def test_the_dma_receives_each_slice_in_its_place(board, taken, given):
    board.memory[layout.ARENA_START :] = 0xFF
    (answer,) = answers_to(board, second_kind.request(5, taken, given))
    # The stand-in for the core writes only the last beat of each slice's reply.
    expected = np.full((5, given, LANES), 0xFFFF)
    expected[:, -1] = 0
    assert answer.reply.tolist() == expected.ravel().tolist()
    assert board.ring.shared["resets"] == 0


@each_size
def test_the_fallback_answers_tiles_that_lie_side_by_side(board, taken, given):
    board.mishaps = Mishap.DEAD_CORE
    requests = [second_kind.request(items, taken, given) for items in (20, 3, 7)]
    for answer, request in zip(answers_to(board, *requests), requests, strict=True):
        assert answer.reply.tolist() == second_kind.reply_to(request).tolist()


def test_a_reply_that_would_leave_the_region_is_refused(board, monkeypatch):
    request = second_kind.request(1, 1, 10_000)
    monkeypatch.setattr(second_kind, "reply_to", lambda words: [0] * LANES)  # the host is wrong
    (answer,) = answers_to(board, request)
    assert answer.outcome == Outcome.BAD_DESCRIPTOR
