"""The simulated board, as a PYNQ device."""

import os
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import pynq

from qiattn.board import design
from qiattn.geometry import Geometry
from qiattn_sim.board.dma import Mishap, SimulatedDma
from qiattn_sim.board.memory import Block, Memory
from qiattn_sim.core import SimulatedCore

_SLCR_ADDRESS = 0xF800_0000
_IO_PLL_CONTROL = _SLCR_ADDRESS + 0x108


def write_overlay(folder: Path) -> Path:
    """An empty .bit and .hwh, for the driver to find. The board supplies what they would hold."""
    bit = folder / f"{design.OVERLAY}.bit"
    bit.touch()
    bit.with_suffix(".hwh").touch()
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
        self._fabric: dict[int, SimulatedCore | SimulatedDma] = {}

    def plug_in(self) -> None:
        """Become the device that PYNQ uses."""
        pynq.Device.active_device = self

    def get_bitfile_metadata(self, bitfile_name: str) -> SimpleNamespace:
        divisor = round(design.IO_PLL_MHZ / design.CLOCK_MHZ)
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
        length_bits = int(self.cells[design.DMA_CELL]["parameters"]["c_sg_length_width"])
        self.dma = SimulatedDma(core, self.memory, length_bits, self.mishaps)
        self._fabric = {design.CORE_ADDRESS: core, design.DMA_ADDRESS: self.dma}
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
        return self.memory.allocate(shape, np.dtype(dtype), self)

    # Like PYNQ 3.1's, these two act on the whole buffer.
    def flush(self, block: Block, offset: int, pointer: int, size: int) -> None:
        block.stored[:] = block.cached

    def invalidate(self, block: Block, offset: int, pointer: int, size: int) -> None:
        block.cached[:] = block.stored

    def _slave(self, address: int) -> SimulatedCore | SimulatedDma:
        self.accesses += 1
        if (slave := self._fabric.get(address - address % design.ADDRESS_RANGE)) is None:
            raise SystemExit(f"bus error at 0x{address:08X}")
        return slave


def _cells() -> dict[str, dict[str, Any]]:
    def cell(name: str, kind: str, address: int, **parameters: int) -> dict[str, Any]:
        return {
            "fullpath": name,
            "type": kind,
            "phys_addr": address,
            "addr_range": design.ADDRESS_RANGE,
            "parameters": {key: str(value) for key, value in parameters.items()},
            "interrupts": {},
            "gpio": {},
        }

    cells = [
        cell(design.CORE_CELL, "xilinx.com:module_ref:qiattn:1.0", design.CORE_ADDRESS),
        cell(
            design.DMA_CELL,
            "xilinx.com:ip:axi_dma:7.1",
            design.DMA_ADDRESS,
            c_include_sg=0,
            c_sg_length_width=design.DMA_LENGTH_BITS,
            c_include_mm2s=1,
            c_include_s2mm=1,
            c_m_axi_mm2s_data_width=16 * design.LANES,
            c_m_axi_s2mm_data_width=16 * design.LANES,
        ),
    ]
    return {cell["fullpath"]: cell for cell in cells}
