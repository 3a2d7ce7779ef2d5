"""The core's AXI4-Lite register map."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from qiattn.bitfields import Field, Fields
from qiattn.tile import FAULT_CAUSES

ADDRESS_BITS = 8
CORE_ID = int.from_bytes(b"QIAT", "big")
#: The major number changes when the map or the tile format does in a way that breaks drivers.
CORE_VERSION = {"major": 1, "minor": 0}
COUNTER_BITS = 48


class Register(NamedTuple):
    """One 32-bit register. A register with no fields is a single number."""

    offset: int
    access: Literal["read", "write", "read, write", "read, write 1 to clear"]
    doc: str
    fields: Fields = Fields()


_EVENTS = Fields(
    done=Field(0, 1, "the last beat of a reply has left"),
    **{fault.name.lower(): Field(fault, 1, cause) for fault, cause in FAULT_CAUSES.items()},
    bad_logit=Field(len(FAULT_CAUSES) + 1, 1, "a row had a NaN or +inf"),
)

ID = Register(0x00, "read", f'0x{CORE_ID:08X}, "QIAT"')
VERSION = Register(
    0x04,
    "read",
    "the version of this map and of the tile format",
    Fields(
        minor=Field(0, 16, f"{CORE_VERSION['minor']}"),
        major=Field(16, 16, f"{CORE_VERSION['major']}"),
    ),
)
GEOMETRY = Register(
    0x08,
    "read",
    "how the core was built",
    Fields(max_row=Field(0, 16, "the longest row"), lanes=Field(16, 8, "logits in a beat")),
)
CONTROL = Register(
    0x0C,
    "write",
    "each bit acts once when written as 1",
    Fields(
        reset=Field(0, 1, "soft reset: drop all work, and end each open reply as aborted"),
        discard=Field(1, 1, "reset and drop the replies too; for when the receiver was reset"),
        clear_counters=Field(2, 1, "set every counter to 0"),
    ),
)
STATE = Register(
    0x10, "read", "what the core is doing", Fields(busy=Field(0, 1, "a tile is in the core"))
)
EVENTS = Register(0x14, "read, write 1 to clear", "sticky events and errors", _EVENTS)
IRQ_ENABLE = Register(0x18, "read, write", "the bits of EVENTS that raise `irq`", _EVENTS)

#: Each is ``COUNTER_BITS`` wide: the low word is at its offset, and the rest four bytes on.
COUNTERS = {
    "cycles": Register(0x20, "read", "cycles with a tile in the core"),
    "rows": Register(0x28, "read", "rows begun"),
    "elements": Register(0x30, "read", "the lengths of those rows, summed"),
    "stalls": Register(0x38, "read", "cycles in which the receiver refused a beat"),
    "errors": Register(0x40, "read", "status beats with a fault or a bad logit"),
}

REGISTERS = {
    "ID": ID,
    "VERSION": VERSION,
    "GEOMETRY": GEOMETRY,
    "CONTROL": CONTROL,
    "STATE": STATE,
    "EVENTS": EVENTS,
    "IRQ_ENABLE": IRQ_ENABLE,
    **{name.upper(): register for name, register in COUNTERS.items()},
}


def read_counters(read: Callable[[int], int]) -> dict[str, int]:
    """Every counter, through a function that reads a word. Exact while the core is not busy."""
    return {name: read(r.offset) | read(r.offset + 4) << 32 for name, r in COUNTERS.items()}
