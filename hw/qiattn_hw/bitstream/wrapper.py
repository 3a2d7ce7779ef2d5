"""The thin Verilog modules, around the core and the engine, that a block design refers to.

Amaranth copies a port's attributes onto its alias wires, so Vivado's attributes go here instead.
"""

from typing import Any, NamedTuple

from amaranth import Value

from qiattn.board import design
from qiattn.geometry import Geometry
from qiattn_hw import verilog
from qiattn_hw.bitstream.handoff import CORE_MODULE, ENGINE_MODULE
from qiattn_hw.core import Core
from qiattn_hw.engine import verilog as engine_verilog
from qiattn_hw.engine.engine import Engine
from qiattn_hw.engine.memory.masters import MOST_OPEN
from qiattn_hw.sizes import Sizes

GEOMETRY = Geometry(lanes=design.LANES)

# Vivado sizes a module's address block from these bits, and the block must cover its range.
_ADDRESS_BITS = (design.ADDRESS_RANGE - 1).bit_length()
_BUSES = {
    "s_axis": "axis",
    "m_axis": "axis",
    "s_axi": "aximm",
    "m_axi0": "aximm",
    "m_axi1": "aximm",
}
_SIGNALS = {
    "aclk": "clock:1.0 aclk CLK",
    "aresetn": "reset:1.0 aresetn RST",
    "irq": "interrupt:1.0 irq INTERRUPT",
}
_MASTER = f"PROTOCOL AXI3, MAX_BURST_LENGTH 16, NUM_READ_OUTSTANDING {MOST_OPEN}"
_PARAMETERS = {
    "aresetn": "POLARITY ACTIVE_LOW",
    "irq": "SENSITIVITY LEVEL_HIGH",
    "s_axi_awaddr": "PROTOCOL AXI4LITE",
    "m_axi0_araddr": f"{_MASTER}, NUM_WRITE_OUTSTANDING {MOST_OPEN}",
    "m_axi1_araddr": f"{_MASTER}, READ_WRITE_MODE READ_ONLY",
}


class _Port(NamedTuple):
    direction: str
    width: int


def sources() -> dict[str, str]:
    """The Verilog of the core, the engine and their wrappers, by file name."""
    core, engine = Core(sizes=Sizes(geometry=GEOMETRY)), Engine()
    found = {}
    for module, top, text, ports in (
        (CORE_MODULE, verilog.TOP, verilog.generate(GEOMETRY), verilog.ports(core)),
        (
            ENGINE_MODULE,
            engine_verilog.TOP,
            engine_verilog.generate(),
            engine_verilog.ports(engine),
        ),
    ):
        found[f"{top}.v"] = text
        found[f"{module}.v"] = _wrapper(module, top, _pins(ports))
    return found


def _wrapper(module: str, top: str, inner: dict[str, _Port]) -> str:
    # Vivado's IP drives these, and the design has no use for them: tiles are whole beats.
    outer = inner | {
        "s_axi_awaddr": _Port("input", _ADDRESS_BITS),
        "s_axi_araddr": _Port("input", _ADDRESS_BITS),
        "s_axi_awprot": _Port("input", 3),
        "s_axi_arprot": _Port("input", 3),
        "s_axis_tkeep": _Port("input", inner["m_axis_tkeep"].width),
    }
    buses = [bus for bus in _BUSES if any(name.startswith(f"{bus}_") for name in outer)]
    # No FREQ_HZ: a fixed one would clash with every clock but its own.
    clock = {"aclk": f"ASSOCIATED_BUSIF {':'.join(buses)}, ASSOCIATED_RESET aresetn"}
    declarations = ",\n".join(
        _declaration(name, outer[name], (_PARAMETERS | clock).get(name)) for name in sorted(outer)
    )
    connections = ",\n".join(
        f"    .{name}({name}{_bits(port.width)})" for name, port in inner.items()
    )
    return (
        f"/* verilator lint_off UNUSEDSIGNAL */\nmodule {module} (\n{declarations}\n);\n"
        f"  {top} core (\n{connections}\n  );\nendmodule\n"
    )


def _pins(ports: tuple[dict[str, Any], dict[str, Any]]) -> dict[str, _Port]:
    found = dict.fromkeys(["aclk", "aresetn"], _Port("input", 1))
    for direction, values in zip(("input", "output"), ports, strict=True):
        found |= {name: _Port(direction, len(Value.cast(v))) for name, v in values.items()}
    return found


def _declaration(name: str, port: _Port, parameters: str | None) -> str:
    if name in _SIGNALS:
        info = f"signal:{_SIGNALS[name]}"
    else:
        bus, _, member = name.rpartition("_")
        info = f"interface:{_BUSES[bus]}:1.0 {bus} {member.upper()}"
    lines = [f'(* X_INTERFACE_INFO = "xilinx.com:{info}" *)']
    if parameters:
        lines.append(f'(* X_INTERFACE_PARAMETER = "{parameters}" *)')
    lines.append(f"{port.direction} wire {_bits(port.width)}".rstrip() + f" {name}")
    return "\n".join(f"  {line}" for line in lines)


def _bits(width: int) -> str:
    return f"[{width - 1}:0]" if width > 1 else ""
