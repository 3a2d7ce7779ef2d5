"""Registers for streams that carry at most one item in two cycles.

READY is then simply the absence of an item, so a stall travels back one stage in each cycle.
"""

from typing import Any

from amaranth import Module, Signal, Value
from amaranth.lib import stream


def offer(m: Module, sink: Any, payload: Any, when: Any) -> Any:
    """Put an item in ``sink``'s register, if ``when`` and it is empty. Gives whether it went in."""
    taken = Signal(src_loc_at=1)
    held = Signal(len(Value.cast(sink.p)), reset_less=True)
    m.d.comb += [taken.eq(when & ~sink.valid), Value.cast(sink.p).eq(held)]
    m.d.sync += sink.valid.eq(taken | sink.valid & ~sink.ready)
    with m.If(~sink.valid):
        m.d.sync += held.eq(payload)
    return taken


def staged(m: Module, source: Any, payload: Any) -> Any:
    """A stream of ``payload``, which is worked out from ``source``'s item."""
    sink = stream.Signature(payload.shape()).create(src_loc_at=1)
    offer(m, sink, payload, source.valid)
    m.d.comb += source.ready.eq(~sink.valid)
    return sink


def record(m: Module, layout: Any, **fields: Any) -> Any:
    """A signal of this layout with these fields. The others are 0."""
    made = Signal(layout, src_loc_at=1)
    m.d.comb += [Value.cast(made[name]).eq(value) for name, value in fields.items()]
    return made
