"""The core's AXI4-Lite register map. The engine's has the same CONTROL, STATE and events."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import attrs

from qiattn.bitfields import Field, Fields
from qiattn.formats import COUNT_BITS
from qiattn.geometry import Geometry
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


class RegisterMap(NamedTuple):
    """All that differs between the core's registers and the engine's.

    Attributes:
        constants: the values of the registers that never change, by name.
        events: the bits of EVENTS and IRQ_ENABLE.
        counters: each is ``COUNTER_BITS`` wide, with the rest four bytes after its low word.
        increment_bits: for the counters that can rise by more than 1 in a cycle.
        settings: whole words that software sets. They ignore writes while a tile is in.
    """

    constants: dict[str, tuple[Register, int]]
    events: Fields
    counters: dict[str, Register]
    increment_bits: dict[str, int]
    settings: dict[str, Register]

    def named(self) -> dict[str, Register]:
        """Every register, in the order of their offsets."""
        every = {name: register for name, (register, _) in self.constants.items()}
        every |= {"CONTROL": CONTROL, "STATE": STATE}
        for name, register in (("EVENTS", EVENTS), ("IRQ_ENABLE", IRQ_ENABLE)):
            every[name] = register._replace(fields=self.events)
        every |= {name.upper(): each for name, each in (self.counters | self.settings).items()}
        return dict(sorted(every.items(), key=lambda item: item[1].offset))


def event_fields(causes: Mapping[Any, str]) -> Fields:
    """A bit for a reply's end, and one for each fault."""
    faults = {fault.name.lower(): Field(fault, 1, cause) for fault, cause in causes.items()}
    return Fields(done=Field(0, 1, "the last beat of a reply has left"), **faults)


def version_register(major: int, minor: int) -> Register:
    """VERSION, described with its value."""
    fields = Fields(minor=Field(0, 16, f"{minor}"), major=Field(16, 16, f"{major}"))
    return Register(0x04, "read", "the version of this map and of the tile format", fields)


_EVENTS = Fields(
    **event_fields(FAULT_CAUSES),
    bad_logit=Field(len(FAULT_CAUSES) + 1, 1, "a row had a NaN or +inf"),
)

ID = Register(0x00, "read", f'0x{CORE_ID:08X}, "QIAT"')
VERSION = version_register(**CORE_VERSION)
GEOMETRY = Register(
    0x08,
    "read",
    "how the core was built",
    Fields(
        max_row=Field(0, 16, "the longest row"),
        lanes=Field(16, 8, "logits in a beat"),
        softmax_only=Field(24, 1, "1: it takes no steps"),
    ),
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
STATE = Register(0x10, "read", "what it is doing", Fields(busy=Field(0, 1, "a tile is in")))
EVENTS = Register(0x14, "read, write 1 to clear", "sticky events and errors", _EVENTS)
IRQ_ENABLE = Register(0x18, "read, write", "the bits of EVENTS that raise `irq`", _EVENTS)

COUNTERS = {
    "cycles": Register(0x20, "read", "cycles with a tile in the core"),
    "rows": Register(0x28, "read", "rows begun"),
    "elements": Register(0x30, "read", "the lengths of those rows, summed"),
    "stalls": Register(0x38, "read", "cycles in which the receiver refused a beat"),
    "errors": Register(0x40, "read", "status beats with a fault or a bad logit"),
}


def core_map(geometry: Geometry) -> RegisterMap:
    """The registers of one build of the core."""
    constants = {
        "ID": (ID, CORE_ID),
        "VERSION": (VERSION, VERSION.fields.encode(**CORE_VERSION)),
        "GEOMETRY": (GEOMETRY, GEOMETRY.fields.encode(**attrs.asdict(geometry))),
    }
    return RegisterMap(constants, _EVENTS, COUNTERS, {"elements": COUNT_BITS}, {})


REGISTERS = core_map(Geometry()).named()


def read_counters(
    read: Callable[[int], int], counters: Mapping[str, Register] = COUNTERS
) -> dict[str, int]:
    """Every counter, through a function that reads a word. Exact while no tile is in."""
    return {name: read(r.offset) | read(r.offset + 4) << 32 for name, r in counters.items()}
