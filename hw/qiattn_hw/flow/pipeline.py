"""Pipeline registers, and the protocol between the blocks of the datapath.

The datapath never stalls. Its blocks are joined by *flows*, which are streams that are always
ready, under these rules:

1. A beat enters a pass only when the buffer at the pass's far end has room for it.
2. Every row has at least one beat, and the cycle after its last beat carries none.
3. Rows keep their order, and at most ``rows_in_flight`` are in the core, so a count of rows
   indexes a table of what is known about each.
4. Only the flags that say what is valid have a reset. A payload means nothing without its flag.
"""

from typing import Any

from amaranth import Module, Mux, Signal, Value
from amaranth.lib import stream


def flow(shape: Any) -> stream.Signature:
    """A stream that its receiver cannot stall."""
    return stream.Signature(shape, always_ready=True)


def register(m: Module, value: Any, *, keep_if: Any = None, enable: Any = 1) -> Any:
    """``value`` a cycle later, with no reset; zero instead where ``keep_if`` was false."""
    source = Value.cast(value)
    held = Signal(value.shape(), reset_less=True, src_loc_at=1)
    with m.If(enable):
        m.d.sync += Value.cast(held).eq(source if keep_if is None else Mux(keep_if, source, 0))
    return held


def delay(m: Module, value: Any, cycles: int) -> Any:
    """``value``, ``cycles`` later."""
    for _ in range(cycles):
        value = register(m, value)
    return value


def delay_flag(m: Module, flag: Any, cycles: int = 1) -> Any:
    """A one-bit flag ``cycles`` later, and cleared by a reset on its way."""
    line = Signal(cycles, src_loc_at=1)
    m.d.sync += line.eq(line << 1 | flag)
    return line[-1]


def count(m: Module, event: Any, width: int) -> Any:
    """The cycles since reset in which ``event`` was true, modulo ``2 ** width``."""
    total = Signal(width, src_loc_at=1)
    with m.If(event):
        m.d.sync += total.eq(total + 1)
    return total


def forward_beats(m: Module, source: Any, sink: Any, cycles: int) -> None:
    """Drive the framing of one flow of beats from that of another, ``cycles`` earlier."""
    m.d.comb += [
        sink.valid.eq(delay_flag(m, source.valid, cycles)),
        sink.p.last.eq(delay(m, source.p.last, cycles)),
    ]
