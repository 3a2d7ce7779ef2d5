"""The AXI signatures. Each channel is an Amaranth stream, whose rules are AXI's."""

from typing import Any

from amaranth.lib import stream, wiring
from amaranth.lib.data import StructLayout
from amaranth.lib.wiring import In, Out

from qiattn.formats import HALF_BITS
from qiattn.registers import ADDRESS_BITS
from qiattn_hw import layouts

WORD_BITS = 32


def tile_stream(lanes: int) -> Any:
    """AXI4-Stream, with ``last`` as TLAST."""
    return stream.Signature(layouts.beat(HALF_BITS, lanes))


#: AXI4-Lite, seen from the manager. Every response is OKAY, so none is carried.
LITE = wiring.Signature(
    {
        "aw": Out(stream.Signature(ADDRESS_BITS)),
        "w": Out(stream.Signature(StructLayout({"data": WORD_BITS, "strobes": WORD_BITS // 8}))),
        "b": In(stream.Signature(0)),
        "ar": Out(stream.Signature(ADDRESS_BITS)),
        "r": In(stream.Signature(WORD_BITS)),
    }
)
