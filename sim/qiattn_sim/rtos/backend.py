"""The ``rtos`` backend."""

from collections import deque
from collections.abc import Iterable, Iterator

import numpy as np

from qiattn import registers
from qiattn.backends.base import Counters
from qiattn.backends.engine import ArenaEngine
from qiattn.backends.tiled import Job, TiledBackend
from qiattn.engine.registers import COUNTERS, shared_counters
from qiattn.errors import DeviceError
from qiattn.rtos.layout import OUTCOME_CAUSES
from qiattn.rtos.ring import GEOMETRY, Answer
from qiattn_sim.rtos.system import System

_WINDOW = 2
_ARENA_BYTES, _CACHE_BYTES = 64 << 20, 256 << 20
# Virtual time: enough for the core to be given up, and for the C kernel to do the largest tiles.
_TIMEOUT_S = 10.0


class RtosBackend(TiledBackend):
    """The firmware's tasks in front of the Verilated 4-lane core and the engine.

    Attributes:
        system: the simulated board, with its virtual clock and the monitor's records.
    """

    tile_logits = 1 << 21
    simulated = True

    def __init__(self) -> None:
        super().__init__(GEOMETRY)
        region_bytes = _ARENA_BYTES + _CACHE_BYTES
        self.system = System(region_bytes=region_bytes, cache_bytes=_CACHE_BYTES, fit_engine=False)
        self.engine = _Engine(self.system)

    def counters(self) -> Counters:
        """The core's own counters, with the engine's added."""
        assert self.system.core
        with self._exclusive():
            counted = [registers.read_counters(self.system.core.read)]
            if engine := self.system.engine:
                counted.append(shared_counters(registers.read_counters(engine.read, COUNTERS)))
            return self._with_steps(*counted)

    def exchange(self, jobs: Iterable[Job]) -> Iterator[np.ndarray]:
        return _replies(self.system, (job.request for job in jobs))


class _Engine(ArenaEngine):
    remedy = "use the model backend, which has no limit"

    def __init__(self, system: System) -> None:
        super().__init__()
        self._system = system

    def _arena(self) -> tuple[int, np.ndarray]:
        self._system.fit_engine()
        _settle(self._system)  # or an abandoned tile could write to a piece after it is zeroed
        return self._system.ring.cache_address, self._system.ring.cache_memory

    def _exchange(self, requests: list[np.ndarray]) -> list[np.ndarray]:
        return list(_replies(self._system, requests))


def _replies(system: System, requests: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    _settle(system)
    tickets: deque[int] = deque()
    answered: dict[int, Answer] = {}

    def next_reply() -> np.ndarray:
        while tickets[0] not in answered:
            for answer in _wait(system):
                # A copy, because the next submission may take its place.
                reply = None if answer.reply is None else answer.reply.copy()
                answered[answer.ticket] = answer._replace(reply=reply)
        answer = answered.pop(tickets.popleft())
        if answer.reply is None:
            raise DeviceError(f"the firmware refused a tile: {OUTCOME_CAUSES[answer.outcome]}")
        return answer.reply

    for request in requests:
        tickets.append(system.ring.submit(request))
        if len(tickets) == _WINDOW:
            yield next_reply()
    while tickets:
        yield next_reply()


def _settle(system: System) -> None:
    """Wait for the tiles of a call that was cut short."""
    while system.ring.outstanding:
        _wait(system)


def _wait(system: System) -> list[Answer]:
    if answers := system.run(system.now_s + _TIMEOUT_S):
        return answers
    raise DeviceError(f"the firmware did not answer within {_TIMEOUT_S:g} s of virtual time")
