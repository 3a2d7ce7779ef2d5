"""The two kinds of memory: block RAM for beats, and LUT RAM for what is known about each row."""

from typing import Any

from amaranth import Module, Signal, Value
from amaranth.lib.memory import Memory

from qiattn.geometry import ROWS_IN_FLIGHT
from qiattn_hw.flow.pipeline import count

ROW_INDEX_BITS = (ROWS_IN_FLIGHT - 1).bit_length()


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


def row_table(m: Module, value: Any, *, write: Any, read_at: Any, write_at: Any = None) -> Any:
    """One ``value`` for each row in flight; by default, each write is for the next row."""
    return ram(
        m,
        value,
        depth=ROWS_IN_FLIGHT,
        style="distributed",
        write=write,
        write_at=row_count(m, write) if write_at is None else write_at,
        read_at=read_at,
    )


def recall(m: Module, source: Any, name: str, row: Any) -> Any:
    """The last value of field ``name`` that a flow with an ``index`` field gave for ``row``."""
    return row_table(m, source.p[name], write=source.valid, write_at=source.p.index, read_at=row)


def row_count(m: Module, event: Any) -> Any:
    """A count of rows: a row index, and one more bit to tell none waiting from all waiting."""
    return count(m, event, ROW_INDEX_BITS + 1)
