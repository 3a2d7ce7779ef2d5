"""The core as a folder to hand to a colleague, who needs no Python to use or to test it."""

from importlib import metadata, resources
from itertools import chain
from pathlib import Path
from string import Template

import attrs
import numpy as np

import qiattn
from qiattn import c_header, registers
from qiattn.errors import InputError
from qiattn.files import check_writable, read_text, write_text
from qiattn.geometry import Geometry
from qiattn_hw.netlist_text import check_name
from qiattn_hw.verilog import generate
from qiattn_sim.package.vectors import exchanges

_LARGEST_FILE = 64 << 20


class _Template(Template):
    delimiter = "%%"  # Verilog has its own use for $


def files(geometry: Geometry, name: str) -> dict[str, str]:
    """Each file's name and text."""
    requests, replies = (
        [line for packet in packets for line in _beats(packet, geometry.lanes)]
        for packets in zip(*exchanges(geometry), strict=True)
    )
    built = attrs.asdict(geometry)
    values = built | {
        "name": name,
        "version": qiattn.__version__,
        "requests": len(requests),
        "replies": len(replies),
        "id": registers.CORE_ID,
        "id_at": registers.ID.offset,
        "geometry": registers.GEOMETRY.fields.encode(**built),
        "geometry_at": registers.GEOMETRY.offset,
    }
    sizes = (f"#define {name.upper()}_{key.upper()} {value:d}" for key, value in built.items())
    header = chain(sizes, c_header.tile_format(), c_header.core_registers())
    return {
        f"{name}.v": generate(geometry, name),
        f"{name}.h": c_header.guarded(f"{name}.h", header),
        f"{name}.core": _filled("fusesoc.core.in", values),
        f"{name}_tb.v": _filled("testbench.v.in", values),
        f"{name}_requests.hex": "".join(requests),
        f"{name}_replies.hex": "".join(replies),
        f"{name}_LICENSE.txt": metadata.distribution("qiattn").read_text("licenses/LICENSE") or "",
    }


def write(folder: Path, geometry: Geometry, name: str, *, replace: bool = False) -> list[Path]:
    """Write the files. A file that differs from the new one is kept, unless ``replace``."""
    check_name(name)
    check_writable(folder / f"{name}.v")
    texts = {folder / file: text for file, text in files(geometry, name).items()}
    for path, text in texts.items():
        if not replace and path.exists() and read_text(path, _LARGEST_FILE) != text:
            raise InputError(f"{path} exists and differs: choose another folder, or use --replace")
    for path, text in texts.items():
        write_text(path, text)
    return list(texts)


def _filled(template: str, values: dict[str, object]) -> str:
    return _Template(resources.read_text(__name__, template, encoding="utf-8")).substitute(values)


def _beats(packet: np.ndarray, lanes: int) -> list[str]:
    """A line of hex for each beat: TLAST, then TDATA."""
    beats = packet.reshape(-1, lanes)[:, ::-1].astype(">u2")
    last = len(beats) - 1
    return [f"{at == last:d}_{beat.tobytes().hex('_', 2)}\n" for at, beat in enumerate(beats)]
