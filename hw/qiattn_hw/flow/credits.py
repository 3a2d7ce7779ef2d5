"""Credits: room in a buffer that is reserved before the data sets out."""

from amaranth import Cat, Module, Signal, signed
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from qiattn_hw.flow.checks import check


class Credits(wiring.Component):
    """Counts free places.

    Parameters:
        places: how many there are.

    Members:
        claim: take one; only while ``available``.
        release: give one back.
        available: one is free. It comes straight from a register.
    """

    def __init__(self, *, places: int) -> None:
        self.places = places
        super().__init__({"claim": In(1), "release": In(1), "available": Out(1)})

    def elaborate(self, platform: object) -> Module:
        m = Module()
        # One less than the free places, so that the sign bit says when there are none.
        spare = Signal(signed((self.places - 1).bit_length() + 1), init=self.places - 1)
        with m.If(self.claim != self.release):
            m.d.sync += spare.eq(spare + Cat(1, self.claim).as_signed())
        m.d.comb += self.available.eq(~spare[-1])

        check(m, platform, self.available | ~self.claim, "no credit is claimed that is not there")
        all_free = spare == self.places - 1
        check(m, platform, ~(all_free & self.release), "no credit is returned twice")
        return m
