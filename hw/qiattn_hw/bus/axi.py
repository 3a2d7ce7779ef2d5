"""The AXI signatures. Each channel is an Amaranth stream, whose rules are AXI's."""

from typing import Any

from amaranth.lib import stream, wiring
from amaranth.lib.data import StructLayout
from amaranth.lib.wiring import In, Out

from qiattn.formats import HALF_BITS
from qiattn.registers import ADDRESS_BITS
from qiattn_hw import layouts
from qiattn_hw.flow.pipeline import flow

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

#: The data width of a Zynq's HP port.
HP_BITS = 64
# An incrementing burst of ``length + 1`` whole words. All have one ID, so they keep their order.
_HP_ADDRESS = stream.Signature(StructLayout({"address": 32, "length": 4}))
#: The read channels and the write channels of an AXI3 manager that takes every response at once.
HP_READ = wiring.Signature(
    {
        "ar": Out(_HP_ADDRESS),
        "r": In(flow(StructLayout({"data": HP_BITS, "response": 2, "last": 1}))),
    }
)
HP_WRITE = wiring.Signature(
    {
        "aw": Out(_HP_ADDRESS),
        "w": Out(stream.Signature(StructLayout({"data": HP_BITS, "last": 1}))),
        "b": In(flow(2)),
    }
)
