"""A board with the firmware running on it."""

import _ctypes
import ctypes
import enum
import math
import shutil
import tempfile
import weakref
from functools import lru_cache
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from qiattn.board.design import CLOCK_MHZ
from qiattn.errors import DeviceError, InputError
from qiattn.geometry import ROWS_IN_FLIGHT, SLACK_BEATS
from qiattn.kinds.rows import cached_tile_cycles, measure
from qiattn.rtos import layout
from qiattn.rtos.layout import Policy
from qiattn.rtos.ring import GEOMETRY, Answer, Ring
from qiattn_sim.core import SimulatedCore
from qiattn_sim.rtos.build import library

_PICOSECOND = 1e-12
# Python sees Ctrl-C only between calls into the simulator.
_LONGEST_CALL_PS = 10**10
_LARGEST_REGION = 1 << 31
_BUFFERS = 3

_non_negative: Any = attrs.validators.ge(0)


@attrs.frozen(kw_only=True)
class Costs:
    """What the processor and the DMA take. docs/rtos.md says where each figure comes from.

    The first five are instructions; a block is a basic block of the firmware.
    """

    block: float = attrs.field(default=8, validator=_non_negative)
    call: float = attrs.field(default=115, validator=_non_negative)
    task_switch: float = attrs.field(default=280, validator=_non_negative)
    interrupt: float = attrs.field(default=60, validator=_non_negative)
    tick: float = attrs.field(default=400, validator=_non_negative)
    instruction_ns: float = attrs.field(default=1e3 / 650, validator=_non_negative)
    register_access_ns: float = attrs.field(default=150, validator=_non_negative)
    dma_start_ns: float = attrs.field(default=300, validator=_non_negative)


class Mishap(enum.IntFlag):
    """What can be made to go wrong. Each happens once, except the last."""

    LOST_INTERRUPT = 1
    HANG = 2
    SEND_ERROR = 4
    RECEIVE_ERROR = 8
    DEAD_CORE = 16


_INSTRUCTION_COSTS = ("block", "call", "task_switch", "interrupt", "tick")


class _Host(ctypes.Structure):
    """``host_state`` of rtos/host/host.h."""

    _names = ("register_access", "dma_start", "cycle", "now", "processor_busy", "mishaps")
    _fields_ = tuple((name, ctypes.c_uint64) for name in (*_INSTRUCTION_COSTS, *_names))


class System:
    """The unchanged tasks, a stand-in for the kernel, a DMA and a core. Time is virtual.

    Args:
        policy: which waiting tile goes next.
        rtl: False puts the latency formula in the Verilated core's place. That is hundreds of
            times faster, and its replies hold no probabilities.
        slice_cycles: by default, the firmware's own.
        clock_mhz: the core's clock.

    Attributes:
        ring: where tiles are submitted.
        core: the Verilated core, if there is one.
    """

    def __init__(
        self,
        *,
        policy: Policy = Policy.PRIORITY,
        rtl: bool = True,
        slice_cycles: int | None = None,
        region_bytes: int = 256 << 20,
        clock_mhz: float = CLOCK_MHZ,
        costs: Costs = Costs(),
    ) -> None:
        if not layout.ARENA_START < region_bytes <= _LARGEST_REGION:
            raise InputError(f"region_bytes must be {layout.ARENA_START + 1} to {_LARGEST_REGION}")
        if not 10 <= clock_mhz <= 2000:
            raise InputError(f"clock_mhz must be 10 to 2000, not {clock_mhz!r}")
        if slice_cycles is not None and not 0 < slice_cycles <= 1 << 22:
            raise InputError(f"slice_cycles must be 1 to {1 << 22}, not {slice_cycles!r}")
        self._native = native = _private_copy()
        native.host_ticks.restype, native.host_run.argtypes = ctypes.c_uint64, (ctypes.c_uint64,)
        self._host = host = _Host.in_dll(native, "host")
        for name in _INSTRUCTION_COSTS:
            setattr(host, name, round(1e3 * costs.instruction_ns * getattr(costs, name)))
        host.register_access = round(1e3 * costs.register_access_ns)
        host.dma_start, host.cycle = round(1e3 * costs.dma_start_ns), round(1e6 / clock_mhz)

        self.core = SimulatedCore(GEOMETRY) if rtl else None
        if self.core:
            native.host_use_rtl(*self.core.native())
        else:
            native.host_use_formula(_TIME_TILE)
        padded = np.zeros(region_bytes + layout.ALIGNMENT, np.uint8)
        self.memory = padded[-padded.ctypes.data % layout.ALIGNMENT :][:region_bytes]
        settings = map(ctypes.c_uint32, (region_bytes, Policy(policy), slice_cycles or 0))
        if error := native.host_start(ctypes.c_void_p(self.memory.ctypes.data), *settings):
            raise DeviceError(f"the firmware did not start: error {error}")
        # Through the library, and not its functions, which would not keep it loaded.
        self.ring = Ring(
            self.memory,
            clock=lambda: int(native.host_ticks()),
            doorbell=lambda: native.host_ring_doorbell(),
        )

    @property
    def now_s(self) -> float:
        """Virtual seconds since the start."""
        return float(self._host.now * _PICOSECOND)

    @property
    def processor_s(self) -> float:
        """The part of them in which the processor was busy."""
        return float(self._host.processor_busy * _PICOSECOND)

    @property
    def mishaps(self) -> Mishap:
        """Those that are still to happen. Add one, and it befalls the next thing that it can."""
        return Mishap(self._host.mishaps)

    @mishaps.setter
    def mishaps(self, mishaps: Mishap) -> None:
        self._host.mishaps = mishaps

    def run(self, until_s: float) -> list[Answer]:
        """Let time pass until there are answers, or until then."""
        until, host = math.ceil(until_s / _PICOSECOND), self._host
        while not (answers := self.ring.reap()) and host.now < until:
            self._native.host_run(min(until, host.now + _LONGEST_CALL_PS))
        return answers


def _private_copy() -> ctypes.CDLL:
    """The firmware's memory is static, so each system loads a library of its own."""
    original = library()
    with tempfile.TemporaryDirectory(dir=original.parent) as folder:
        native = ctypes.CDLL(str(shutil.copy(original, Path(folder))))
    weakref.finalize(native, _ctypes.dlclose, native._handle).atexit = False
    return native


@lru_cache(maxsize=1024)
def timing(rows: tuple[int, ...], steps: int) -> tuple[int, int, int]:
    """A tile's latency, interval and lead in cycles, as rtos/host/formula.c defines them."""
    # Enough copies to fill the core, after which each one more adds the same.
    copies = -(-2 * ROWS_IN_FLIGHT // len(rows))
    latency, full, one_more = (
        cached_tile_cycles(rows * count, steps, GEOMETRY) for count in (1, copies, copies + 1)
    )
    interval = one_more - full
    held = _BUFFERS * GEOMETRY.buffer_beats + SLACK_BEATS
    if len(rows) >= ROWS_IN_FLIGHT:
        held = min(held, ROWS_IN_FLIGHT * interval // len(rows))
    return latency, interval, max(held, latency - interval)


def _time_tile(address: int, size: int, found: Any) -> None:
    request = memoryview((ctypes.c_char * size).from_address(address)).cast("B")
    found.contents[:] = timing(*measure(request, GEOMETRY.lanes))


_TIMING = ctypes.POINTER(ctypes.c_uint64 * 3)
_TIME_TILE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_uint32, _TIMING)(_time_tile)
