"""Every record that travels between the blocks of the core."""

from typing import Any

from amaranth import signed
from amaranth.lib.data import ArrayLayout, Field, FlexibleLayout, StructLayout

from qiattn import formats as f
from qiattn import tile
from qiattn.bitfields import Fields
from qiattn.settings import Settings


def layout_of(fields: Fields, size: int) -> Any:
    """The Amaranth view of a word that the software describes."""
    return FlexibleLayout(size, {n: Field(width, at) for n, (at, width, _) in fields.items()})


def beat(lane: Any, lanes: int) -> Any:
    """``lanes`` positions of a row, and whether they are its last."""
    return StructLayout({"lanes": ArrayLayout(lane, lanes), "last": 1})


HALF = StructLayout({"fraction": f.HALF_FRAC, "exponent": 5, "negative": 1})
HEADER = layout_of(tile.HEADER, f.HALF_BITS * tile.HEADER_WORDS)
STATUS = layout_of(tile.STATUS, f.HALF_BITS)
STEPS_BITS = tile.HEADER["steps"].width

#: One position after the exponential. A masked one is all zeros.
AMPLITUDE = StructLayout({"u": f.U_FRAC, "live": 1})
#: After marking. No amplitude of zero reaches a threshold, so a marked zero stands for a mask:
#: a bit fewer in the largest buffer.
MARKED_AMPLITUDE = StructLayout({"psi": f.PSI_FRAC, "marked": 1})

MARKING_TICKET = StructLayout({"scale": f.SCALE_FRAC, "threshold": f.MARK_FRAC})

# Pairs are indexed by the marked flag.
TOTALS = StructLayout(
    {"sums": ArrayLayout(f.SUM_BITS - 1, 2), "counts": ArrayLayout(f.COUNT_BITS, 2)}
)
COEFFICIENTS = StructLayout({"shift": signed(f.BLEND_BITS), "floor": f.FLOOR_FRAC + 1})
ROW_END = StructLayout({"status": STATUS, "ends_tile": 1})
OUTPUT_TICKET = StructLayout({"coefficients": ArrayLayout(COEFFICIENTS, 2), "end": ROW_END})
SOFTMAX_TICKET = StructLayout({"scale": f.SCALE_FRAC, "end": ROW_END})


def row(rows_in_flight: int) -> Any:
    """What the intake knows of a row when its last beat is in."""
    return StructLayout(
        {
            "index": range(rows_in_flight),
            **{name: tile.HEADER[name].width for name in Settings._fields},
            "bad_logit": 1,
            "fault": tile.STATUS["fault"].width,
            "opens_tile": 1,
            "ends_tile": 1,
        }
    )


def progress(rows_in_flight: int) -> Any:
    """What a row's steps so far have added to its two sums."""
    gains = ArrayLayout(signed(f.SUM_BITS + 1), 2)
    return StructLayout({"index": range(rows_in_flight), "gains": gains, "steps": STEPS_BITS})
