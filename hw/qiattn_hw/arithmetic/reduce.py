"""Reducing every position of a row to one value."""

from collections.abc import Callable, Sequence
from typing import Any

from amaranth import Cat, Module, Mux, Shape, Signal

from qiattn_hw.flow.pipeline import delay_flag, register


def tree_latency(lanes: int) -> int:
    """The levels of a binary tree over the lanes."""
    return (lanes - 1).bit_length()


def tree(m: Module, values: Sequence[Any], combine: Callable[[Any, Any], Any]) -> Any:
    """The lanes combined, ``tree_latency`` cycles later."""
    while len(values) > 1:
        values = [
            register(m, combine(a, b)) for a, b in zip(values[::2], values[1::2], strict=True)
        ]
    return values[0]


def add_choice(value: Any, choice: Any) -> Any:
    """``value + choice``, where ``choice`` is a multiplexer that should cost no LUTs of its own.

    Only one operand's logic can share the adder's LUTs. Synthesis may swap the operands of a sum,
    but not those of a difference, so this is written as ``value - ~choice - 1``.
    """
    complement = -1 ^ choice
    return (value.shift_left(1) - Cat(1, complement).as_signed()).shift_right(1)


def accumulate(m: Module, value: Any, *, first: Any, width: int) -> Any:
    """The sum since ``first``, a cycle later. Sums may touch, but none may have a gap in it."""
    total = Signal(Shape(width, value.shape().signed), reset_less=True, src_loc_at=1)
    m.d.sync += total.eq(add_choice(value, Mux(first, 0, total)))
    return total


def reduce_rows(
    m: Module,
    values: Sequence[Any],
    combine: Callable[[Any, Any], Any],
    *,
    valid: Any,
    last: Any,
    width: int,
    identity: int = 0,
) -> tuple[Any, Any]:
    """Combine the lanes of each beat, then the beats of each row.

    Gives a flag and the total that it marks, ``tree_latency + 1`` cycles after the last beat.
    """
    ends, value = valid & last, tree(m, values, combine)
    for _ in range(tree_latency(len(values))):
        valid, ends = delay_flag(m, valid), delay_flag(m, ends)
    total, done = Signal(width, init=identity), delay_flag(m, ends)
    # The gap after a row leaves a cycle to start afresh in, which costs no logic.
    with m.If(done):
        m.d.sync += total.eq(identity)
    with m.Elif(valid):
        m.d.sync += total.eq(combine(total, value))
    return done, total
