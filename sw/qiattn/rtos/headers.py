"""Usage: python -m qiattn.rtos.headers FOLDER. Writes the C headers from the Python definitions."""

import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from qiattn import formats, geometry, latency, logits, tables
from qiattn.board import design, dma
from qiattn.c_header import bit_fields, constants_of, core_registers, defines, guarded, tile_format
from qiattn.engine import formats as engine_formats
from qiattn.engine import latency as engine_latency
from qiattn.engine import registers as engine_registers
from qiattn.engine import tiles
from qiattn.engine.layout import BEAT, BLOCK, Layout
from qiattn.fixed import lanes, scalars
from qiattn.rtos import layout
from qiattn.rtos.ring import DMA_BYTES_PER_CYCLE
from qiattn.search import PAGE


def headers() -> dict[str, str]:
    """Each header's name and text."""
    parts = {
        "qiattn_tile.h": _tile(),
        "qiattn_arithmetic.h": _arithmetic(),
        "qiattn_registers.h": _registers(),
        "qiattn_engine.h": _engine(),
        "qiattn_ring.h": _ring(),
    }
    return {name: guarded(name, lines) for name, lines in parts.items()}


def write_headers(folder: Path) -> None:
    """Write every header into ``folder``."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in headers().items():
        (folder / name).write_text(text, encoding="utf-8")


def _tile() -> Iterator[str]:
    yield from defines("", {"LANES": design.LANES} | constants_of(geometry))
    yield from tile_format()
    # The serial bound is linear in a row's beats and in the steps.
    core = geometry.Geometry(lanes=design.LANES)
    least, longer, stepped = (
        latency.serial_cycles([beats * core.lanes], steps, core)
        for beats, steps in ((1, 0), (2, 0), (1, 1))
    )
    serial = {"BEAT": longer - least, "STEP": stepped - least, "ROW": 2 * least - longer}
    yield from defines("SERIAL_CYCLES_PER_", serial)


def _arithmetic() -> Iterator[str]:
    numbers = constants_of(formats) | constants_of(lanes) | constants_of(scalars)
    del numbers["LONGEST_ROW"]  # in the tile's header
    yield from defines("", numbers | {"MASK_GAP": int(logits.MASK_GAP)})
    for name, table in (("EXPONENTIAL", tables.EXPONENTIAL), ("INVERSE_ROOT", tables.INVERSE_ROOT)):
        sizes = {"ARGUMENT_BITS": table.argument_bits, "FRACTION_BITS": table.fraction_bits}
        sizes |= {"DROP_BITS": table.drop_bits, "SEGMENTS": len(table.bases)}
        yield from defines(f"{name}_", sizes)
        for part, values in (("BASES", table.bases), ("SLOPES", table.slopes)):
            lines = textwrap.wrap(", ".join(map(str, values.tolist())), 90)
            yield " \\\n    ".join([f"#define QI_{name}_{part} {{", *lines, "}"])


def _registers() -> Iterator[str]:
    addresses = {"ADDRESS": design.CORE.address, "DMA_ADDRESS": design.CORE_DMA.address}
    yield from defines("CORE_", addresses)
    yield from core_registers()
    yield from defines("DMA_", constants_of(dma))
    yield from defines("DMA_", {"LENGTH_BITS": design.DMA_LENGTH_BITS})
    yield from defines("IRQ_", design.INTERRUPTS)


def _engine() -> Iterator[str]:
    yield from defines("ENGINE_", {"ADDRESS": design.ENGINE.address})
    yield from defines("ENGINE_", {"DMA_ADDRESS": design.ENGINE_DMA.address})
    yield from defines("ENGINE_", {"ID": engine_registers.ENGINE_ID})
    yield from defines("ENGINE_VERSION_", engine_registers.ENGINE_VERSION)
    for name in ("ID", "VERSION", "WINDOW_START", "WINDOW_STOP"):
        yield from defines("ENGINE_REG_", {name: getattr(engine_registers, name).offset})
    sizes = {"BEAT": BEAT, "BLOCK": BLOCK, "PAGE": PAGE, "MOST_BYTES": tiles.MOST_BYTES}
    yield from defines("ENGINE_", sizes)
    yield from defines("ENGINE_KIND_", tiles.Kind.__members__)
    yield from defines("ENGINE_FAULT_", tiles.Fault.__members__)
    yield from bit_fields("ENGINE_HEADER_", tiles.HEADER)
    yield from bit_fields("ENGINE_DESCRIPTOR_", tiles.DESCRIPTOR)
    layouts = [Layout(width) for width in engine_formats.WIDTHS]
    rows = ", ".join(f"{{{each.width}, {each.sure_bytes}, {each.page_bytes}}}" for each in layouts)
    yield f"#define QI_ENGINE_LAYOUTS {{{rows}}}"

    # These count a write's descriptor among its beats, and add the time that the DMA takes.
    per_beat = engine_latency.WRITE_BEAT_CYCLES
    writing = {"WRITE": engine_latency.WRITE_CYCLES - per_beat}
    writing["BEAT"] = per_beat + BEAT // DMA_BYTES_PER_CYCLE
    yield from defines("ENGINE_CYCLES_PER_", writing)
    # The slowest head there is: the widest, with the largest group, whose settings all differ.
    width, most = max(engine_formats.WIDTHS), engine_formats.MOST_TOKENS
    steps = range(1 << tiles.SETTINGS["steps"].width)[-engine_formats.MOST_GROUP :]
    short, long = (
        engine_latency.head_cycles(tokens, tokens, width=width, steps=steps) for tokens in (1, most)
    )
    yield from defines("ENGINE_MOST_CYCLES_PER_", {"HEAD": short, "TOKEN": long // most + 1})


def _ring() -> Iterator[str]:
    yield "#include <stdint.h>"
    yield from defines("RING_", constants_of(layout))
    yield from defines("POLICY_", layout.Policy.__members__)
    yield from defines("OUTCOME_", layout.Outcome.__members__)
    for record in layout.RECORDS:
        yield "\ntypedef struct {"
        for name, kind, doc, length in record.members:
            c_type = f"qi_{kind.name}" if isinstance(kind, layout.Record) else f"{np.dtype(kind)}_t"
            yield f"    {c_type} {name}{f'[{length}]' if length else ''}; /* {doc} */"
        yield f"}} qi_{record.name};"
        yield f'_Static_assert(sizeof(qi_{record.name}) == {record.dtype.itemsize}, "layout");'


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    write_headers(Path(sys.argv[1]))
