"""The simulated board, as a PYNQ device."""

import os
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import pynq
from pynq.pl_server import global_state

from qiattn.board import design, handoff
from qiattn.geometry import Geometry
from qiattn_sim.board.dma import Mishap, SimulatedDma
from qiattn_sim.board.memory import Block, Memory
from qiattn_sim.core import Simulated, SimulatedCore
from qiattn_sim.engine import SimulatedEngine

_SLCR_ADDRESS = 0xF800_0000
_IO_PLL_CONTROL = _SLCR_ADDRESS + 0x108
# Python takes thousands, which would be slow to simulate.
_CYCLES_BETWEEN_ACCESSES = 16


def write_overlay(folder: Path, mhz: float = design.CLOCK_MHZ) -> Path:
    """An empty .bit, and a .hwh that has only the clock. The board supplies the rest."""
    bit = folder / f"{design.OVERLAY}.bit"
    bit.touch()
    settings = {
        "IOPLL_CTRL_FBDIV": design.IO_PLL_MULTIPLIER,
        "FCLK0_PERIPHERAL_DIVISOR0": round(design.IO_PLL_MHZ / mhz),
        "FCLK0_PERIPHERAL_DIVISOR1": 1,
    }
    listed = "".join(f'<PARAMETER NAME="PCW_{name}" VALUE="{n}"/>' for name, n in settings.items())
    module = f'<MODULE INSTANCE="ps"><PARAMETERS>{listed}</PARAMETERS></MODULE>'
    bit.with_suffix(".hwh").write_text(f"<EDKSYSTEM>{module}</EDKSYSTEM>")
    return bit


class SimulatedBoard(pynq.Device):
    """A Zynq-7000 whose every bitstream is the block design of :mod:`qiattn.board.design`.

    Attributes:
        cells: what the .hwh says. Change it before the overlay is loaded.
        forced: addresses that read as the given words, as in some other bitstream.
        mishaps: add one, and it befalls the next transfer.
        accesses: register reads and writes so far.
    """

    arch = "armv7l"
    simulated = True

    def __init__(self) -> None:
        super().__init__(f"simulated {os.getpid()} {id(self)}")
        self.capabilities = {"REGISTER_RW": True}
        self.memory = Memory()
        self.cells = _cells()
        self.forced: dict[int, int] = {}
        self.mishaps: set[Mishap] = set()
        self.accesses = 0
        self._clock_registers = {_IO_PLL_CONTROL: design.IO_PLL_MULTIPLIER << 12}
        self._fabric: dict[int, Simulated | SimulatedDma] = {}
        self._last_mhz: float | None = None

    @property
    def meminfo(self) -> str:
        """The line of Linux's /proc/meminfo that the driver reads."""
        return f"CmaFree: {(self.memory.capacity - self.memory.used) // 1024} kB"

    def plug_in(self) -> None:
        """Become the device that PYNQ uses."""
        pynq.Device.active_device = self
        # PYNQ keeps its state among its own files, where another simulated board would see it.
        self._state_folder = tempfile.TemporaryDirectory()
        global_state.STATE_DIR = self._state_folder.name

    def get_bitfile_metadata(self, bitfile_name: str) -> SimpleNamespace:
        # As PYNQ does, it believes that the overlay is the last one, while its state file says so.
        if self._last_mhz is None or not global_state.global_state_file_exists():
            self._last_mhz = handoff.clock_mhz(Path(bitfile_name).with_suffix(".hwh"))
        divisor = round(design.IO_PLL_MHZ / self._last_mhz)
        return SimpleNamespace(
            ip_dict=self.cells,
            clock_dict={0: {"enable": 1, "divisor0": divisor, "divisor1": 1}},
            mem_dict={},
            gpio_dict={},
            hierarchy_dict={},
            interrupt_pins={},
            interrupt_controllers={},
            systemgraph=None,
        )

    def download(self, bitstream: Any, parser: Any = None) -> None:
        core = SimulatedCore(Geometry(lanes=design.LANES))
        engine = SimulatedEngine(self.memory.stored.view(np.int8), whole_window=False)
        self.dma, self.engine_dma = (
            SimulatedDma(each, self.memory, self.mishaps) for each in (core, engine)
        )
        slaves: list[Simulated | SimulatedDma] = [core, self.dma, engine, self.engine_dma]
        self._fabric = {cell.address: own for cell, own in zip(design.CELLS, slaves, strict=True)}
        names = {"bitfile_name": bitstream.bitfile_name, "active_name": self.tag}
        state = global_state.GlobalState(**names, bitfile_hash="", timestamp="", psddr={})
        global_state.save_global_state(state)
        self.post_download(bitstream, parser)

    def read_registers(self, address: int, length: int) -> bytes:
        if address in self.forced:
            word = self.forced[address]
        elif address >= _SLCR_ADDRESS:
            word = self._clock_registers.get(address, 0)
        else:
            word = self._slave(address).read(address % design.ADDRESS_RANGE)
        return word.to_bytes(length, "little")

    def write_registers(self, address: int, data: bytes) -> None:
        word = int.from_bytes(data, "little")
        if address >= _SLCR_ADDRESS:
            self._clock_registers[address] = word
        else:
            self._slave(address).write(address % design.ADDRESS_RANGE, word)

    def allocate(self, shape: Any, dtype: Any, cacheable: bool = False) -> np.ndarray:
        return self.memory.allocate(shape, np.dtype(dtype), self, cacheable=cacheable)

    # Like PYNQ 3.1's, these two act on the whole buffer.
    def flush(self, block: Block, offset: int, pointer: int, size: int) -> None:
        block.stored[:] = block.cached

    def invalidate(self, block: Block, offset: int, pointer: int, size: int) -> None:
        block.cached[:] = block.stored

    def _slave(self, address: int) -> Simulated | SimulatedDma:
        self.accesses += 1
        if (slave := self._fabric.get(address - address % design.ADDRESS_RANGE)) is None:
            raise SystemExit(f"bus error at 0x{address:08X}")
        if isinstance(slave, Simulated):
            slave.run(_CYCLES_BETWEEN_ACCESSES)
        return slave


def _cells() -> dict[str, dict[str, Any]]:
    def described(cell: design.Cell, kind: str, **parameters: int) -> dict[str, Any]:
        return {
            "fullpath": cell.name,
            "type": f"xilinx.com:{kind}",
            "phys_addr": cell.address,
            "addr_range": design.ADDRESS_RANGE,
            "parameters": {key: str(value) for key, value in parameters.items()},
            "interrupts": {},
            "gpio": {},
        }

    dma = {"c_include_sg": 1, "c_include_mm2s": 1, "c_include_s2mm": 1}
    dma |= {f"c_m_axi_{way}_data_width": 16 * design.LANES for way in ("mm2s", "s2mm")}
    dma["c_sg_length_width"] = design.DMA_LENGTH_BITS
    cells = [
        described(design.CORE, "module_ref:qiattn:1.0"),
        described(design.ENGINE, "module_ref:qiattn_engine:1.0"),
        *(
            described(cell, "ip:axi_dma:7.1", **dma)
            for cell in (design.CORE_DMA, design.ENGINE_DMA)
        ),
    ]
    return {cell["fullpath"]: cell for cell in cells}
