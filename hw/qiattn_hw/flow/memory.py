"""A memory with one write port and one read port, in block RAM or in LUT RAM."""

from typing import Any

from amaranth import Module, Signal, Value
from amaranth.lib.memory import Memory


def ram(
    m: Module,
    value: Any,
    *,
    depth: int,
    style: str,
    write: Any,
    write_at: Any,
    read_at: Any,
    read: Any = 1,
) -> Any:
    """Store ``value``, and give the word at ``read_at`` a cycle later.

    No caller uses a word read in the cycle in which it is written, which ``no_rw_check`` tells
    the synthesiser.
    """
    memory = Memory(
        shape=len(Value.cast(value)),
        depth=depth,
        init=[],
        attrs={"ram_style": style, "no_rw_check": 1},
    )
    m.submodules += memory
    writer, reader = memory.write_port(), memory.read_port()
    word = Signal(value.shape(), src_loc_at=1)
    m.d.comb += [
        writer.en.eq(write),
        writer.addr.eq(write_at),
        writer.data.eq(value),
        reader.en.eq(read),
        reader.addr.eq(read_at),
        Value.cast(word).eq(reader.data),
    ]
    return word
