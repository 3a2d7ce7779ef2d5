"""Rewrites the tables of the manual that come from the code. A test checks that they are fresh."""

import re
from pathlib import Path

from qiattn import registers, tile
from qiattn.bitfields import Field, Fields
from qiattn.rtos import layout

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


def _registers() -> str:
    rows, described = [], []
    for name, register in registers.REGISTERS.items():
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


TABLES = {
    **{record.name: _record(record) for record in layout.RECORDS},
    "outcomes": _table(
        ["`outcome`", "Name", "Meaning"],
        [[f"{o.value}", f"`{o.name}`", cause] for o, cause in layout.OUTCOME_CAUSES.items()],
    ),
    "header": _fields(tile.HEADER),
    "status": _fields(tile.STATUS),
    "faults": _table(
        ["`fault`", "Name", "Cause"],
        [[f"{f.value}", f"`{f.name}`", cause] for f, cause in tile.FAULT_CAUSES.items()],
    ),
    "registers": _registers(),
}


def refreshed(text: str) -> str:
    """A page with each marked region filled with its table."""
    return _REGION.sub(lambda region: region[1] + TABLES[region[2]] + region[3], text)


if __name__ == "__main__":
    for page in DOCS.glob("*.md"):
        page.write_text(refreshed(page.read_text(encoding="utf-8")), encoding="utf-8")
