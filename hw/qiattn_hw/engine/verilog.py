"""The engine as Verilog-2005, with the port names that AXI tools recognise."""

from typing import Any

from amaranth import C, Signal

from qiattn.engine.formats import MOST_TOKENS, WIDTHS
from qiattn_hw import netlist_text, verilog
from qiattn_hw.bus.axi import HP_BITS
from qiattn_hw.engine.engine import Engine

TOP = "qiattn_engine"

# Whole words at rising addresses, of normal memory that may be buffered, as the HP ports expect.
_CONSTANTS = {
    "id": C(0, 1),
    "size": C((HP_BITS // 8 - 1).bit_length(), 3),
    "burst": C(1, 2),
    "lock": C(0, 2),
    "cache": C(0b0011, 4),
    "prot": C(0, 3),
}


def ports(engine: Engine) -> tuple[dict[str, Any], dict[str, Any]]:
    """The inputs and the outputs of the top module but for ``aclk`` and ``aresetn``, by name."""
    inputs, outputs = verilog.ports(engine)

    def add(prefix: str, given: dict[str, Any], driven: dict[str, Any]) -> None:
        inputs.update({prefix + name: value for name, value in given.items()})
        outputs.update({prefix + name: value for name, value in driven.items()})

    def add_address(prefix: str, channel: Any) -> None:
        driven = {"addr": channel.p.address, "len": channel.p.length, "valid": channel.valid}
        add(prefix, {"ready": channel.ready}, driven | _CONSTANTS)

    for number, port in enumerate(engine.reads):
        add_address(f"m_axi{number}_ar", port.ar)
        word = port.r.p
        given = {"data": word.data, "resp": word.response, "last": word.last, "valid": port.r.valid}
        add(f"m_axi{number}_r", given | {"id": Signal()}, {"ready": C(1)})
    w, b = engine.writes.w, engine.writes.b
    add_address("m_axi0_aw", engine.writes.aw)
    driven = {"id": C(0, 1), "data": w.p.data, "strb": C(-1, HP_BITS // 8), "last": w.p.last}
    add("m_axi0_w", {"ready": w.ready}, driven | {"valid": w.valid})
    add("m_axi0_b", {"id": Signal(), "resp": b.p, "valid": b.valid}, {"ready": C(1)})
    return inputs, outputs


def generate(name: str = TOP) -> str:
    """The Verilog of the engine, in one self-contained text."""
    netlist_text.check_name(name)
    engine = Engine()
    title = f"the attention engine: heads of up to {max(WIDTHS)}, up to {MOST_TOKENS} tokens"
    return verilog.convert(name, engine, *ports(engine), title=title, options="--engine")
