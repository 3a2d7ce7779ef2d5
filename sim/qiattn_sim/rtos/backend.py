"""The ``rtos`` backend."""

from collections import deque
from collections.abc import Iterable, Iterator

import numpy as np

from qiattn import registers
from qiattn.backends.base import Counters
from qiattn.backends.tiled import Job, TiledBackend
from qiattn.errors import DeviceError
from qiattn.rtos.layout import OUTCOME_CAUSES
from qiattn.rtos.ring import GEOMETRY, Answer
from qiattn_sim.rtos.system import System

_WINDOW = 2
# Virtual time: enough for the core to be given up, and for the C kernel to do the largest tiles.
_TIMEOUT_S = 10.0


class RtosBackend(TiledBackend):
    """The firmware's tasks in front of the Verilated 4-lane core.

    Attributes:
        system: the simulated board, with its virtual clock and the monitor's records.
    """

    tile_logits = 1 << 21
    simulated = True

    def __init__(self) -> None:
        super().__init__(GEOMETRY)
        self.system = System(region_bytes=64 << 20)

    def counters(self) -> Counters:
        """The core's own counters."""
        assert self.system.core
        with self._exclusive():
            return Counters(**registers.read_counters(self.system.core.read))

    def exchange(self, jobs: Iterable[Job]) -> Iterator[np.ndarray]:
        ring = self.system.ring
        while ring.outstanding:  # those of a call that was cut short
            self._wait()
        tickets: deque[int] = deque()
        answered: dict[int, Answer] = {}

        def next_reply() -> np.ndarray:
            while tickets[0] not in answered:
                for answer in self._wait():
                    # A copy, because the next submission may take its place.
                    reply = None if answer.reply is None else answer.reply.copy()
                    answered[answer.ticket] = answer._replace(reply=reply)
            answer = answered.pop(tickets.popleft())
            if answer.reply is None:
                raise DeviceError(f"the firmware refused a tile: {OUTCOME_CAUSES[answer.outcome]}")
            return answer.reply

        for job in jobs:
            tickets.append(ring.submit(job.request))
            if len(tickets) == _WINDOW:
                yield next_reply()
        while tickets:
            yield next_reply()

    def _wait(self) -> list[Answer]:
        if answers := self.system.run(self.system.now_s + _TIMEOUT_S):
            return answers
        raise DeviceError(f"the firmware did not answer within {_TIMEOUT_S:g} s of virtual time")
