"""The core as Verilog-2005, with the port names that AXI tools recognise."""

import re
from typing import Any

from amaranth import C, ClockDomain, Module, Signal, Value
from amaranth.back import verilog

from qiattn.geometry import Geometry
from qiattn_hw.core import Core
from qiattn_hw.sizes import Sizes

TOP = "qiattn_core"

# Amaranth clears every RAM, a line for each word. No result depends on that, and without it the
# file is a fraction of the size and compiles much faster.
_CLEARED_RAM = re.compile(r"  initial begin\n(?:    \S+ ?\[\d+\] = \d+'h0+;\n)+  end\n")
# Amaranth names an array's element ``\data[3]``. Yosys can mistake that for a bit of ``data``.
_ESCAPED_NAME, _NO_BRACKETS = re.compile(r"\\\S+"), str.maketrans("[", ".", "]")


def ports(core: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The inputs and outputs of the streams and the registers, which the engine has too."""
    requests, replies, lite = core.requests, core.replies, core.control
    okay = C(0, 2)
    inputs = {
        "s_axis_tdata": requests.p.lanes,
        "s_axis_tlast": requests.p.last,
        "s_axis_tvalid": requests.valid,
        "m_axis_tready": replies.ready,
        "s_axi_awaddr": lite.aw.p,
        "s_axi_awvalid": lite.aw.valid,
        "s_axi_wdata": lite.w.p.data,
        "s_axi_wstrb": lite.w.p.strobes,
        "s_axi_wvalid": lite.w.valid,
        "s_axi_bready": lite.b.ready,
        "s_axi_araddr": lite.ar.p,
        "s_axi_arvalid": lite.ar.valid,
        "s_axi_rready": lite.r.ready,
    }
    outputs = {
        "s_axis_tready": requests.ready,
        "m_axis_tdata": replies.p.lanes,
        "m_axis_tkeep": C(-1, 2 * len(replies.p.lanes)),
        "m_axis_tlast": replies.p.last,
        "m_axis_tvalid": replies.valid,
        "s_axi_awready": lite.aw.ready,
        "s_axi_wready": lite.w.ready,
        "s_axi_bresp": okay,
        "s_axi_bvalid": lite.b.valid,
        "s_axi_arready": lite.ar.ready,
        "s_axi_rdata": lite.r.p,
        "s_axi_rresp": okay,
        "s_axi_rvalid": lite.r.valid,
        "irq": core.irq,
    }
    return inputs, outputs


def generate(geometry: Geometry) -> str:
    """The Verilog of module ``qiattn_core``, in one self-contained text."""
    core = Core(sizes=Sizes(geometry=geometry))
    return convert(TOP, core, *ports(core))


def convert(top: str, design: Any, inputs: dict[str, Any], outputs: dict[str, Any]) -> str:
    """A design in a module that has these ports, a clock and a reset."""
    m = Module()
    m.submodules[top.removeprefix("qiattn_")] = design
    m.domains.sync = sync = ClockDomain()
    aclk, aresetn = Signal(name="aclk"), Signal(name="aresetn")
    m.d.comb += [sync.clk.eq(aclk), sync.rst.eq(~aresetn)]

    pins = [aclk, aresetn]
    for name, value in (inputs | outputs).items():
        pins.append(pin := Signal(len(Value.cast(value)), name=name))
        m.d.comb += value.eq(pin) if name in inputs else pin.eq(value)
    # Source locations would put the generating machine's paths into the file.
    text = _CLEARED_RAM.sub("", verilog.convert(m, name=top, ports=pins, emit_src=False))
    return _ESCAPED_NAME.sub(lambda name: name[0].translate(_NO_BRACKETS), text)
