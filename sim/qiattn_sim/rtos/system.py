"""A board with the firmware running on it."""

import _ctypes
import ctypes
import enum
import math
import shutil
import tempfile
import weakref
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from qiattn.board.design import CLOCK_MHZ
from qiattn.engine.layout import BLOCK
from qiattn.errors import DeviceError, InputError
from qiattn.rtos import layout
from qiattn.rtos.layout import Policy
from qiattn.rtos.ring import GEOMETRY, Answer, Ring
from qiattn_sim.core import SimulatedCore
from qiattn_sim.engine import SimulatedEngine
from qiattn_sim.rtos import timing
from qiattn_sim.rtos.build import library

_PICOSECOND = 1e-12
# Python sees Ctrl-C only between calls into the simulator.
_LONGEST_CALL_PS = 10**10
_LARGEST_REGION = 1 << 31
_REGION_ADDRESS = 0x1000_0000
_CORE, _ENGINE = range(2)
# The firmware tries a unit that is down once a second.
_RETRY_S = 1.1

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
    """What can be made to go wrong. Each happens once, except the last two."""

    LOST_INTERRUPT = 1
    HANG = 2
    SEND_ERROR = 4
    RECEIVE_ERROR = 8
    DEAD_CORE = 16
    DEAD_ENGINE = 32


_INSTRUCTION_COSTS = ("block", "call", "task_switch", "interrupt", "tick")


class _Host(ctypes.Structure):
    """``host_state`` of rtos/host/host.h."""

    _given = (*_INSTRUCTION_COSTS, "register_access", "dma_start", "cycle", "prescale")
    _kept = ("now", "processor_busy", "mishaps")
    _fields_ = tuple((name, ctypes.c_uint64) for name in (*_given, *_kept))


class System:
    """The unchanged tasks on a stand-in for the kernel, the core and the engine. Time is virtual.

    Args:
        policy: which waiting tile goes next.
        rtl: False puts the latency formulas in the RTL's place. That is hundreds of times
            faster, and its replies hold no results.
        slice_cycles: by default, the firmware's own.
        cache_bytes: the end of the region that is for the engine's caches.
        fit_engine: False leaves the engine out until :meth:`fit_engine`, as it is slow to compile.
        clock_mhz: the core's and the engine's.
        timer_prescale: by which the global timer is slowed. Linux sets 2.

    Attributes:
        ring: where tiles are submitted.
        core, engine: the Verilated ones, if there are any.
    """

    def __init__(
        self,
        *,
        policy: Policy = Policy.PRIORITY,
        rtl: bool = True,
        slice_cycles: int | None = None,
        region_bytes: int = 256 << 20,
        cache_bytes: int = 0,
        fit_engine: bool = True,
        clock_mhz: float = CLOCK_MHZ,
        timer_prescale: int = 1,
        costs: Costs = Costs(),
    ) -> None:
        if not layout.ARENA_START < region_bytes <= _LARGEST_REGION:
            raise InputError(f"region_bytes must be {layout.ARENA_START + 1} to {_LARGEST_REGION}")
        if not 0 <= cache_bytes < region_bytes - layout.ARENA_START:
            raise InputError(f"cache_bytes must leave an arena in the region, not {cache_bytes!r}")
        if cache_bytes and (cache_bytes % BLOCK or region_bytes % BLOCK):
            raise InputError(f"cache_bytes and region_bytes must be multiples of {BLOCK}")
        if timer_prescale not in range(1, 257):
            raise InputError(f"timer_prescale must be 1 to 256, not {timer_prescale!r}")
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
        host.prescale = timer_prescale

        # The engine's memory counts from address 0. Only the part that is written takes any.
        size = _REGION_ADDRESS + region_bytes
        padded = np.zeros(size + layout.ALIGNMENT, np.uint8)
        self._ddr = padded[-padded.ctypes.data % layout.ALIGNMENT :][:size]
        self.memory = self._ddr[_REGION_ADDRESS:]
        self.core = SimulatedCore(GEOMETRY) if rtl else None
        self.engine: SimulatedEngine | None = None
        if self.core:
            native.host_use_rtl(_CORE, *self.core.native())
        else:
            native.host_use_formula(_CORE, timing.FOR_THE_CORE)
            native.host_use_formula(_ENGINE, timing.FOR_THE_ENGINE)
        if cache_bytes and fit_engine:
            self._connect_engine()
        sizes = _REGION_ADDRESS, region_bytes, cache_bytes
        settings = map(ctypes.c_uint32, (*sizes, Policy(policy), slice_cycles or 0))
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

    def fit_engine(self) -> None:
        """Add the engine if it was left out, and let time pass until the firmware has found it."""
        if self._connect_engine():
            until_s = self.now_s + _RETRY_S
            while self.ring.shared["engine_down"] and self.now_s < until_s:
                self._native.host_run(self._host.now + _LONGEST_CALL_PS)

    def _connect_engine(self) -> bool:
        if self.engine or not self.core:
            return False
        self.engine = SimulatedEngine(self._ddr.view(np.int8), whole_window=False)
        self._native.host_use_rtl(_ENGINE, *self.engine.native())
        return True


def _private_copy() -> ctypes.CDLL:
    """The firmware's memory is static, so each system loads a library of its own."""
    original = library()
    with tempfile.TemporaryDirectory(dir=original.parent) as folder:
        native = ctypes.CDLL(str(shutil.copy(original, Path(folder))))
    weakref.finalize(native, _ctypes.dlclose, native._handle).atexit = False
    return native
