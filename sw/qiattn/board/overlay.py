"""Finding the overlay, loading it, and making sure that it is the one this driver is for."""

import errno
import math
import os
import socket
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import attrs
import numpy as np
import pynq
from pynq.pl_server.global_state import clear_global_state

from qiattn import registers
from qiattn.board import design, handoff
from qiattn.board.dma import DESCRIPTORS, Dma, Registers
from qiattn.engine import registers as engine_registers
from qiattn.engine import tiles
from qiattn.errors import DeviceError, InputError
from qiattn.geometry import Geometry

_REBUILD = "run `make bitstream`, and copy both the .bit and the .hwh"


@attrs.define(eq=False)
class Unit:
    """The core or the engine, and the DMA in front of it."""

    title: str
    lanes: int
    registers: Registers
    dma: Dma


class Fabric(NamedTuple):
    """A loaded overlay."""

    core: Unit
    engine: Unit
    geometry: Geometry
    clock_mhz: float
    simulated: bool


def find(overlay: str | os.PathLike[str] | None) -> Path:
    """The .bit that is named, here or in ``QIATTN_OVERLAY``, or else one in a usual place."""
    if named := overlay or os.environ.get("QIATTN_OVERLAY"):
        places = [Path(named).expanduser()]
    else:
        installed = Path(pynq.__file__).with_name("overlays") / design.OVERLAY
        places = [Path(folder, f"{design.OVERLAY}.bit") for folder in (".", "build", installed)]
    bit = next((place for place in places if place.is_file()), None)
    if bit is None:
        raise InputError(
            f"no overlay at {' or '.join(map(str, places))}: {_REBUILD} there, "
            "or set QIATTN_OVERLAY to the .bit"
        )
    if bit.suffix != ".bit":
        raise InputError(f"the overlay must be a .bit file, not {bit}")
    if not bit.with_suffix(".hwh").is_file():
        raise InputError(f"{bit.with_suffix('.hwh')} is missing: it must lie beside {bit.name}")
    return bit.absolute()


def claim() -> socket.socket:
    """Hold the board until the result is closed: a second user would reload it under the first."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "No devices found")
            tag = pynq.Device.active_device.tag
    except RuntimeError as error:
        raise DeviceError(
            "PYNQ finds no board: run this on one, as root in a login shell (sudo -i)"
        ) from error
    # An abstract socket's name is a lock that needs no file, and that ends with its process.
    lock = socket.socket(socket.AF_UNIX)
    try:
        lock.bind(f"\0qiattn {tag}")
    except OSError as error:
        lock.close()
        if error.errno != errno.EADDRINUSE:
            raise
        raise DeviceError(
            "the board is in use: close the other pynq backend, or stop `qiattn serve`"
        ) from error
    return lock


def load(bit: Path, *, transfer_bytes: int) -> Fabric:
    """Program the fabric, and check it. The DMAs must manage transfers of ``transfer_bytes``."""
    timed_mhz = handoff.clock_mhz(bit.with_suffix(".hwh"))
    try:
        # PYNQ would take a rebuilt overlay for the last one, and use that one's clock.
        clear_global_state()
        overlay = pynq.Overlay(str(bit), download=False)
        # Before any access: on a Zynq, reading an address that nothing answers kills the process.
        cells = {cell: _described(overlay, cell) for cell in design.CELLS}
        for cell in (design.CORE_DMA, design.ENGINE_DMA):
            _check_dma(cells[cell]["parameters"], transfer_bytes)
        overlay.download()
        core, core_dma, engine, engine_dma = (
            pynq.MMIO(cell["phys_addr"], cell["addr_range"]) for cell in cells.values()
        )
    except DeviceError:
        raise
    except Exception as error:  # PYNQ's parsers raise all sorts for a damaged file
        raise DeviceError(f"PYNQ cannot load {bit}: {error}") from error
    clock_mhz = pynq.Clocks.fclk0_mhz
    if not math.isclose(clock_mhz, timed_mhz, rel_tol=1e-3):
        raise DeviceError(
            f"the board runs the overlay at {clock_mhz:g} MHz, but it was timed at {timed_mhz:g}: "
            "restart the board, and use a PYNQ-Z1's or Z2's own image"
        )
    _identify("core", core, registers.CORE_ID, registers.CORE_VERSION)
    _identify("engine", engine, engine_registers.ENGINE_ID, engine_registers.ENGINE_VERSION)
    sizes = registers.GEOMETRY.fields.decode(core.read(registers.GEOMETRY.offset))
    if sizes["lanes"] != design.LANES:
        raise DeviceError(f"the core has {sizes['lanes']} lanes, not {design.LANES}: {_REBUILD}")
    return Fabric(
        Unit("core", design.LANES, core, _started(core_dma)),
        Unit("engine", tiles.LANES, engine, _started(engine_dma)),
        Geometry(**sizes),
        clock_mhz,
        hasattr(overlay.device, "simulated"),
    )


def _described(overlay: Any, cell: design.Cell) -> dict[str, Any]:
    for path, found in overlay.ip_dict.items():
        # PYNQ may add the interface's name to that of a module reference.
        if path.partition("/")[0] == cell.name and found.get("phys_addr") == cell.address:
            return dict(found)
    raise DeviceError(f"the .hwh has no {cell.name} at 0x{cell.address:08X}: {_REBUILD}")


def _identify(title: str, unit: Registers, wanted_id: int, version: dict[str, int]) -> None:
    if (found := unit.read(registers.ID.offset)) != wanted_id:
        raise DeviceError(
            f"the .bit has no qiattn {title} (its ID reads 0x{found:08X}): {_REBUILD}"
        )
    major = registers.VERSION.fields.decode(unit.read(registers.VERSION.offset))["major"]
    if major != version["major"]:
        raise DeviceError(
            f"the {title} is version {major}, and this driver needs {version['major']}: {_REBUILD}"
        )


def _check_dma(parameters: dict[str, str], transfer_bytes: int) -> None:
    settings = {name.lower(): value for name, value in parameters.items()}
    if not int(settings.get("c_include_sg", 0)):
        raise DeviceError(f"a DMA is built without scatter-gather: {_REBUILD}")
    if (most := (1 << int(settings["c_sg_length_width"])) - 1) < transfer_bytes:
        raise DeviceError(
            f"a DMA moves at most {most} bytes at once, and a tile may have {transfer_bytes}: "
            f"{_REBUILD}"
        )


def _started(dma_registers: Registers) -> Dma:
    try:
        dma = Dma(dma_registers, pynq.allocate(DESCRIPTORS, np.uint32, cacheable=False))
    except (RuntimeError, MemoryError) as error:
        raise DeviceError(f"cannot get any contiguous memory: {error}") from error
    dma.reset()
    dma.run()
    return dma
