"""Rewrites the tables of the manual that come from the code. A test checks that they are fresh."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from qiattn import registers, tile
from qiattn.bitfields import Field, Fields
from qiattn.engine import registers as engine_registers
from qiattn.engine import tiles as engine_tiles
from qiattn.rtos import layout
from qiattn.settings import Settings
from qiattn_sim.package.vectors import reply_to

DOCS = Path(__file__).parents[1] / "docs"
_REGION = re.compile(r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def _table(heading: list[str], rows: list[list[str]]) -> str:
    lines = [heading, ["---"] * len(heading), *rows]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def _bits(field: Field) -> str:
    top = field.offset + field.width - 1
    return f"{top}:{field.offset}" if field.width > 1 else f"{top}"


def _fields(fields: Fields) -> str:
    rows = [[_bits(field), f"`{name}`", field.doc] for name, field in fields.items()]
    return _table(["Bits", "Field", "Meaning"], rows)


def _faults(causes: dict[Any, str]) -> str:
    rows = [[f"{fault.value}", f"`{fault.name}`", cause] for fault, cause in causes.items()]
    return _table(["`fault`", "Name", "Cause"], rows)


def _registers(named: dict[str, registers.Register]) -> str:
    rows, described = [], []
    for name, register in named.items():
        rows.append([f"0x{register.offset:02X}", f"`{name}`", register.access, register.doc])
        if register.fields not in described:
            described.append(register.fields)
            rows += [["", f"{_bits(f)} `{n}`", "", f.doc] for n, f in register.fields.items()]
    return _table(["Offset", "Register, bits", "Access", "Meaning"], rows)


def _record(record: layout.Record) -> str:
    rows = [
        [f"{record.dtype.fields[name][1]}", f"`{name}{f'[{length}]' if length else ''}`", doc]
        for name, _, doc, length in record.members
    ]
    return _table(["Offset", f"`qi_{record.name}`, {record.dtype.itemsize} bytes", "Meaning"], rows)


def _worked_tile() -> str:
    rows = np.array([[1, 2, 3, -np.inf, -np.inf], [0, -np.inf, 0, 0, 0]], np.float16)
    lengths, settings = np.array([3, 5]), Settings._make([0] * len(Settings._fields))
    packets = {
        "Request": tile.pack(rows, lengths, settings, 4),
        "Reply": reply_to(rows, lengths, settings, 4),
    }
    meanings = iter(
        [
            "4 lanes, 2 rows, kind 1, version 1, magic",
            *["the rest of the header: no steps"] * 3,
            "a row of 3",
            "1, 2 and 3; the padding is ignored",
            "a row of 5",
            "0, -inf, 0 and 0",
            "0 and padding, with TLAST",
            "0.090, 0.245 and 0.665",
            "its status: no fault",
            "0.25, 0, 0.25 and 0.25",
            "0.25",
            "its status, with TLAST",
        ]
    )
    lines = [
        [name * (at == 0), f"`{beat[::-1].astype('>u2').tobytes().hex('_', 2)}`", next(meanings)]
        for name, words in packets.items()
        for at, beat in enumerate(words.reshape(-1, 4))
    ]
    return _table(["Packet", "`TDATA`", "Meaning"], lines)


TABLES = {
    "worked_tile": _worked_tile(),
    **{record.name: _record(record) for record in layout.RECORDS},
    "outcomes": _table(
        ["`outcome`", "Name", "Meaning"],
        [[f"{o.value}", f"`{o.name}`", cause] for o, cause in layout.OUTCOME_CAUSES.items()],
    ),
    "header": _fields(tile.HEADER),
    "status": _fields(tile.STATUS),
    "faults": _faults(tile.FAULT_CAUSES),
    "registers": _registers(registers.REGISTERS),
    "engine_header": _fields(engine_tiles.HEADER),
    "engine_descriptor": _fields(engine_tiles.DESCRIPTOR),
    "engine_settings": _fields(engine_tiles.SETTINGS),
    "engine_result": _fields(engine_tiles.RESULT),
    "engine_faults": _faults(engine_tiles.FAULT_CAUSES),
    "engine_registers": _registers(engine_registers.MAP.named()),
}


def refreshed(text: str) -> str:
    """A page with each marked region filled with its table."""
    return _REGION.sub(lambda region: region[1] + TABLES[region[2]] + region[3], text)


if __name__ == "__main__":
    for page in DOCS.glob("*.md"):
        page.write_text(refreshed(page.read_text(encoding="utf-8")), encoding="utf-8")
