"""The thin Verilog module around the core that a block design refers to.

Amaranth copies a port's attributes onto its alias wires, so Vivado's attributes go here instead.
"""

from typing import NamedTuple

from amaranth import Value

from qiattn.board import design
from qiattn.geometry import Geometry
from qiattn_hw.core import Core
from qiattn_hw.sizes import Sizes
from qiattn_hw.verilog import TOP, generate, ports

MODULE = "qiattn_axi"
GEOMETRY = Geometry(lanes=design.LANES)

# Vivado sizes a module's address block from these bits, and the block must cover its range.
_ADDRESS_BITS = (design.ADDRESS_RANGE - 1).bit_length()
_BUSES = {"s_axis": "axis", "m_axis": "axis", "s_axi": "aximm"}
_SIGNALS = {
    "aclk": "clock:1.0 aclk CLK",
    "aresetn": "reset:1.0 aresetn RST",
    "irq": "interrupt:1.0 irq INTERRUPT",
}
# No FREQ_HZ: a fixed one would clash with every clock but its own.
_PARAMETERS = {
    "aclk": f"ASSOCIATED_BUSIF {':'.join(_BUSES)}, ASSOCIATED_RESET aresetn",
    "aresetn": "POLARITY ACTIVE_LOW",
    "irq": "SENSITIVITY LEVEL_HIGH",
    "s_axi_awaddr": "PROTOCOL AXI4LITE",
}


class _Port(NamedTuple):
    direction: str
    width: int


def sources() -> dict[str, str]:
    """The Verilog of the core and of its wrapper, by file name."""
    return {f"{TOP}.v": generate(GEOMETRY), f"{MODULE}.v": wrapper()}


def wrapper() -> str:
    """The Verilog of module ``qiattn_axi``."""
    inner = _core_ports()
    # Vivado's IP drives these, and the core has no use for them: tiles are whole beats.
    outer = inner | {
        "s_axi_awaddr": _Port("input", _ADDRESS_BITS),
        "s_axi_araddr": _Port("input", _ADDRESS_BITS),
        "s_axi_awprot": _Port("input", 3),
        "s_axi_arprot": _Port("input", 3),
        "s_axis_tkeep": _Port("input", inner["m_axis_tkeep"].width),
    }
    declarations = ",\n".join(_declaration(name, outer[name]) for name in sorted(outer))
    connections = ",\n".join(
        f"    .{name}({name}{_bits(port.width)})" for name, port in inner.items()
    )
    return (
        f"module {MODULE} (\n{declarations}\n);\n  {TOP} core (\n{connections}\n  );\nendmodule\n"
    )


def _core_ports() -> dict[str, _Port]:
    core = Core(sizes=Sizes(geometry=GEOMETRY))
    core._MustUse__silence = True  # only its ports are read, so it is never elaborated
    found = dict.fromkeys(["aclk", "aresetn"], _Port("input", 1))
    for direction, values in zip(("input", "output"), ports(core), strict=True):
        found |= {name: _Port(direction, len(Value.cast(v))) for name, v in values.items()}
    return found


def _declaration(name: str, port: _Port) -> str:
    if name in _SIGNALS:
        info = f"signal:{_SIGNALS[name]}"
    else:
        bus, _, member = name.rpartition("_")
        info = f"interface:{_BUSES[bus]}:1.0 {bus} {member.upper()}"
    lines = [f'(* X_INTERFACE_INFO = "xilinx.com:{info}" *)']
    if name in _PARAMETERS:
        lines.append(f'(* X_INTERFACE_PARAMETER = "{_PARAMETERS[name]}" *)')
    lines.append(f"{port.direction} wire {_bits(port.width)}".rstrip() + f" {name}")
    return "\n".join(f"  {line}" for line in lines)


def _bits(width: int) -> str:
    return f"[{width - 1}:0]" if width > 1 else ""
