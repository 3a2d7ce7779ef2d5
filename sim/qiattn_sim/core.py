"""A Verilated design, seen from the pins of its streams and its registers."""

import ctypes
import weakref
from pathlib import Path

import numpy as np

from qiattn import registers
from qiattn.errors import DeviceError
from qiattn.geometry import Geometry
from qiattn.kinds import Job
from qiattn_sim import build

# Python sees Ctrl-C only between calls into the simulator.
_CYCLES_PER_CALL = 1 << 16
# Long enough for the engine's open bursts to finish.
_RECOVERY_CYCLES = 1000


class _Streams(ctypes.Structure):
    _fields_ = (
        ("source", ctypes.c_void_p),
        ("source_beats", ctypes.c_uint64),
        ("sink", ctypes.c_void_p),
        ("sink_beats", ctypes.c_uint64),
        ("cycle", ctypes.c_uint64),
        ("source_tlast", ctypes.c_bool),
        ("sink_ended", ctypes.c_bool),
        ("irq", ctypes.c_bool),
    )


class Simulated:
    """A design just out of reset. Time passes only in :meth:`run` and in register accesses."""

    def __init__(self, library: Path, title: str, lanes: int) -> None:
        self._title, self.lanes = title, lanes
        self._glue = glue = ctypes.CDLL(str(library))
        handle, word = ctypes.c_void_p, ctypes.c_uint32
        for function, result, arguments in (
            (glue.sim_open, handle, ()),
            (glue.sim_close, None, (handle,)),
            (glue.sim_streams, ctypes.POINTER(_Streams), (handle,)),
            (glue.sim_run, None, (handle, ctypes.c_uint64)),
            (glue.sim_read, ctypes.c_int64, (handle, word)),
            (glue.sim_write, ctypes.c_int64, (handle, word, word)),
        ):
            function.restype, function.argtypes = result, arguments
        self._handle = glue.sim_open()
        weakref.finalize(self, glue.sim_close, self._handle)
        self._streams = glue.sim_streams(self._handle).contents
        # The glue holds pointers into these.
        self._source = self._sink = np.empty(0, np.uint16)

    @property
    def cycle(self) -> int:
        """Clock cycles so far."""
        return int(self._streams.cycle)

    @property
    def irq(self) -> bool:
        """The interrupt line."""
        return bool(self._streams.irq)

    @property
    def sending(self) -> bool:
        """Whether any of the packet given to :meth:`send` is still to be taken."""
        return bool(self._streams.source_beats)

    @property
    def ended(self) -> bool:
        """Whether TLAST has come since :meth:`receive`."""
        return bool(self._streams.sink_ended)

    @property
    def received(self) -> np.ndarray:
        """The words that have come since :meth:`receive`."""
        lanes = self.lanes
        return self._sink[: (len(self._sink) // lanes - self._streams.sink_beats) * lanes]

    def progress(self) -> int:
        """A number that rises, now and then, for as long as it is working on a tile."""
        return len(self.received) - int(self._streams.source_beats) + len(self._source)

    def native(self) -> tuple[object, ...]:
        """What C needs to clock it: its handle and streams, and the glue's run, read and write."""
        glue, handle = self._glue, ctypes.c_void_p(self._handle)
        return handle, ctypes.byref(self._streams), glue.sim_run, glue.sim_read, glue.sim_write

    def send(self, words: np.ndarray, *, tlast: bool = True) -> None:
        """Offer the whole beats of a packet, in place of any that is still on offer."""
        self._source = np.ascontiguousarray(words, np.uint16)
        self._streams.source = self._source.ctypes.data
        self._streams.source_beats = len(self._source) // self.lanes
        self._streams.source_tlast = tlast

    def receive(self, words: int) -> None:
        """Be ready for one packet of at most this many words."""
        self._sink = np.empty(words, np.uint16)
        self._streams.sink = self._sink.ctypes.data
        self._streams.sink_beats = words // self.lanes
        self._streams.sink_ended = False

    def run(self, cycles: int) -> None:
        """Run the clock, stopping early if the packet being received ends or fills its room."""
        self._glue.sim_run(self._handle, cycles)

    def read(self, offset: int) -> int:
        """Read a register over AXI4-Lite."""
        return self._answer(self._glue.sim_read(self._handle, offset))

    def write(self, offset: int, value: int) -> None:
        """Write a register over AXI4-Lite."""
        self._answer(self._glue.sim_write(self._handle, offset, value))

    def exchange(self, job: Job) -> np.ndarray:
        """Send a request and take its reply, as fast as they will go."""
        deadline = self.cycle + job.cycles
        try:
            self.send(job.request)
            self.receive(job.reply_words)
            while not self.ended and self.cycle < deadline:
                self.run(min(deadline - self.cycle, _CYCLES_PER_CALL))
        finally:
            ended, reply = self.ended, self.received
            # A refused tile is answered before all of it has gone in.
            if not ended or self.sending:
                self._recover()
        if not ended:
            raise DeviceError(f"the {self._title} did not answer within its {job.cycles} cycles")
        return reply

    def _recover(self) -> None:
        self.send(np.empty(0))
        self.receive(0)
        self.write(registers.CONTROL.offset, registers.CONTROL.fields.encode(discard=1))
        self.run(_RECOVERY_CYCLES)

    def _answer(self, value: int) -> int:
        if value < 0:
            raise DeviceError(f"the simulated {self._title} did not answer on AXI4-Lite")
        return value


class SimulatedCore(Simulated):
    """One core."""

    def __init__(self, geometry: Geometry) -> None:
        super().__init__(build.library(build.core(geometry)), "core", geometry.lanes)
        self.geometry = geometry
