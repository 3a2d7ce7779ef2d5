"""Binary16: comparing it, and converting from and to fixed point."""

from typing import Any

from amaranth import Array, C, Cat, Module, Mux, Signal, signed
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from qiattn.formats import HALF_BITS, HALF_FRAC, HALF_ONE, LOGIT_BITS, LOGIT_FRAC, PROB_FRAC
from qiattn_hw.flow.pipeline import delay, delay_flag, register
from qiattn_hw.layouts import HALF

# A binary16 is its 11-bit significand times 2 ** (exponent - _UNIT_EXPONENT).
_UNIT_EXPONENT = 25


def larger(a: Any, b: Any) -> Any:
    """The larger of two binary16 patterns, neither of them NaN."""
    take_a = Mux(a[-1] == b[-1], (a[:-1] > b[:-1]) ^ a[-1], b[-1])
    return Mux(take_a, a, b)


class HalfToFixed(wiring.Component):
    """:func:`qiattn.fixed.lanes.to_fixed`, leaving the carry of a negation to the next adder.

    Members:
        half: a finite binary16.
        ones_complement, negative: ``LATENCY`` cycles later. Their sum is the value.
    """

    LATENCY = 2

    def __init__(self) -> None:
        super().__init__(
            {"half": In(HALF), "ones_complement": Out(signed(LOGIT_BITS)), "negative": Out(1)}
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        half = self.half
        # A subnormal is shifted out whole, so its missing leading one needs no care.
        shifted = register(m, Cat(half.fraction, 1) << half.exponent[:2])
        nibbles = register(m, half.exponent[2:])
        lost_bits = _UNIT_EXPONENT - LOGIT_FRAC
        tiny = (half.exponent < lost_bits - HALF_FRAC) & half.as_value()[:-1].any()

        # Shifting by whole nibbles is a 16-bit rotation, repeated and masked: half the logic.
        ring = Cat(shifted, C(0, 16 - len(shifted)))
        rotations = Array(ring.rotate_left(4 * turn) for turn in range(4))
        rotated = register(m, rotations[nibbles[:2]])
        parts = []
        for place in range(lost_bits // 4, (lost_bits + LOGIT_BITS + 2) // 4):
            covered = nibbles.matches(*range(max(place - 3, 0), min(place, 7) + 1))
            parts.append(rotated.word_select(place % 4, 4) & register(m, covered).replicate(4))
        magnitude = Cat(parts)[: LOGIT_BITS - 1] | delay(m, tiny, self.LATENCY)
        m.d.comb += [
            # With a reset, this cannot become a shift-register LUT, which is slow to fan out.
            self.negative.eq(delay_flag(m, half.negative, self.LATENCY)),
            self.ones_complement.eq(magnitude ^ self.negative.replicate(LOGIT_BITS)),
        ]
        return m


class FixedToHalf(wiring.Component):
    """:func:`qiattn.fixed.lanes.to_half`.

    Members:
        prob: a probability.
        live: if 0, the result is 0.
        half: ``LATENCY`` cycles later.
    """

    LATENCY = 3

    def __init__(self) -> None:
        super().__init__({"prob": In(PROB_FRAC + 1), "live": In(1), "half": Out(HALF_BITS)})

    def elaborate(self, platform: object) -> Module:
        m = Module()
        # The window is a leading one, a fraction and a rounding bit. Unshifted, it is a subnormal.
        window_bits = HALF_FRAC + 2
        below_one = self.prob[:-1]
        coarse = _leading(below_one[window_bits - 1 :], step=4)
        wide = below_one.bit_select(Cat(C(0, 2), coarse), window_bits + 3)
        coarse, wide = (register(m, value, keep_if=self.live) for value in (coarse, wide))

        fine = _leading(wide[window_bits - 1 :], step=1)
        window = register(m, wide.bit_select(fine, window_bits))
        shift = register(m, Cat(fine, coarse))

        # The leading one, and any carry from rounding, run on into the exponent.
        rounded = Signal(HALF_BITS - 2)
        m.d.comb += rounded.eq(Cat(window[1:-1], shift) + Cat(window[0], C(0, 9), window[-1]))
        at_least_one = delay(m, self.prob[-1] & self.live, 2)
        m.d.comb += self.half.eq(register(m, Mux(at_least_one, HALF_ONE, rounded)))
        return m


def _leading(value: Any, *, step: int) -> Any:
    """Which of four groups of ``step`` bits is the highest with a bit set; 0 if none is."""
    _, one, two, three = (value[step * group : step * (group + 1)].any() for group in range(4))
    return Cat(three | (one & ~two), three | two)
