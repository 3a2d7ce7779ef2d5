"""The engine's AXI4-Lite register map."""

from qiattn.engine.layout import BLOCK
from qiattn.engine.tiles import FAULT_CAUSES
from qiattn.registers import Register, RegisterMap, event_fields, version_register

ENGINE_ID = int.from_bytes(b"QIEN", "big")
#: The major number changes when the map, the tiles or the cache's layout break drivers.
ENGINE_VERSION = {"major": 1, "minor": 0}

ID = Register(0x00, "read", f'0x{ENGINE_ID:08X}, "QIEN"')
VERSION = version_register(**ENGINE_VERSION)
WINDOW_START = Register(
    0x48, "read, write", f"the first address that it may use, rounded down to {BLOCK} bytes"
)
WINDOW_STOP = Register(
    0x4C, "read, write", "the first that it may not, likewise. It is 0 after a reset"
)

COUNTERS = {
    "cycles": Register(0x20, "read", "cycles with a tile in the engine"),
    "bytes_read": Register(0x28, "read", "from memory"),
    "bytes_written": Register(0x30, "read", "to memory"),
    "stalls": Register(0x38, "read", "cycles in which the receiver refused a beat"),
    "errors": Register(0x40, "read", "tiles given up"),
}

MAP = RegisterMap(
    constants={
        "ID": (ID, ENGINE_ID),
        "VERSION": (VERSION, VERSION.fields.encode(**ENGINE_VERSION)),
    },
    events=event_fields(FAULT_CAUSES),
    counters=COUNTERS,
    increment_bits={"bytes_read": 5, "bytes_written": 4},
    settings={"window_start": WINDOW_START, "window_stop": WINDOW_STOP},
)


def shared_counters(counted: dict[str, int]) -> dict[str, int]:
    """Those that mean the same as the core's, so that a backend adds the two."""
    return {name: counted[name] for name in ("cycles", "stalls", "errors")}
