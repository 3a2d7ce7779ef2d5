"""Multipliers in the shape of a DSP48E1: input, product and sum registers, and a cascade."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from amaranth import Module

from qiattn.formats import SQUARE_DROP
from qiattn_hw.flow.pipeline import delay, register

#: Unsigned bits of the narrow port.
PORT_BITS = 17
MULTIPLY_LATENCY = 3
SQUARE_LATENCY = 4


class Product(NamedTuple):
    """A term of at most 25 x 18 signed bits. The sum so far first loses ``drop`` low bits."""

    wide: Any
    narrow: Any
    drop: int = 0


def multiply_add(m: Module, wide: Any, narrow: Any, addend: Any) -> Any:
    """``wide * narrow + addend``. The addend is read in the last cycle before the result."""
    product = register(m, register(m, wide) * register(m, narrow))
    return register(m, product + addend)


def chain_latency(terms: int) -> int:
    """The cycles that :func:`sum_of_products` takes."""
    return MULTIPLY_LATENCY + terms - 1


def sum_of_products(m: Module, terms: Sequence[Product], constant: int = 0) -> Any:
    """A cascade of multipliers, each adding its term a cycle after the one before."""
    total: Any = constant
    for place, (wide, narrow, drop) in enumerate(terms):
        addend = total.shift_right(drop) if drop else total
        total = multiply_add(m, delay(m, wide, place), delay(m, narrow, place), addend)
    return total


def split(value: Any, bits: int = PORT_BITS) -> tuple[Any, Any]:
    """The unsigned low part that fits a narrow port, and the rest."""
    return value[:bits], value.shift_right(bits)


def square_add(m: Module, value: Any, addend: Any) -> Any:
    """:func:`qiattn.fixed.lanes.square` of a signed value, plus an addend as above.

    With ``value = 16 h + l``, it is ``h * (value + l)``: the pre-adder, and one multiplication.
    """
    held = register(m, value)
    return multiply_add(
        m, held + register(m, value[:SQUARE_DROP]), held.shift_right(SQUARE_DROP), addend
    )
