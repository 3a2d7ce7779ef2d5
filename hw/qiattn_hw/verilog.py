"""The core as Verilog-2005, with the port names that AXI tools recognise."""

from typing import Any

from amaranth import C, ClockDomain, Module, Signal, Value
from amaranth.back import verilog

from qiattn.geometry import Geometry
from qiattn_hw import netlist_text
from qiattn_hw.core import Core
from qiattn_hw.sizes import Sizes

TOP = "qiattn_core"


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


def generate(geometry: Geometry, name: str = TOP) -> str:
    """The core, in one self-contained text. Each module's name starts with ``name``."""
    netlist_text.check_name(name)
    core = Core(sizes=Sizes(geometry=geometry))
    what = "softmax" if geometry.softmax_only else "softmax and QI-Attn"
    title = f"the {geometry.lanes}-lane core: {what} on rows of up to {geometry.max_row} logits"
    options = f"--lanes {geometry.lanes} --max-row {geometry.max_row}"
    options += " --softmax-only" * geometry.softmax_only
    return convert(name, core, *ports(core), title=title, options=options)


def convert(
    top: str,
    design: Any,
    inputs: dict[str, Any],
    outputs: dict[str, Any],
    *,
    title: str,
    options: str,
) -> str:
    """A design in a module that has these ports, a clock and a reset.

    The file's head has its ``title``, and the ``options`` of the command that makes it.
    """
    m = Module()
    m.submodules[type(design).__name__.lower()] = design
    m.domains.sync = sync = ClockDomain()
    aclk, aresetn = Signal(name="aclk"), Signal(name="aresetn")
    m.d.comb += [sync.clk.eq(aclk), sync.rst.eq(~aresetn)]

    pins = [aclk, aresetn]
    for name, value in (inputs | outputs).items():
        pins.append(pin := Signal(len(Value.cast(value)), name=name))
        m.d.comb += value.eq(pin) if name in inputs else pin.eq(value)
    # Source locations would put the generating machine's paths into the file.
    text = verilog.convert(m, name=top, ports=pins, emit_src=False)
    return netlist_text.finished(text, title, f"qiattn verilog {options} --name {top} -o {top}.v")
