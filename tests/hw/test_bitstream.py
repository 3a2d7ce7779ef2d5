"""`make bitstream`, with tclsh and recording commands in Vivado's place."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter, defaultdict
from pathlib import Path
from xml.etree import ElementTree

import filelock
import pytest
from click.testing import CliRunner

from qiattn.board import design
from qiattn.board.handoff import read as read_handoff
from qiattn.errors import InputError, QiattnError
from qiattn_hw import tools
from qiattn_hw.bitstream import boards, handoff, wrapper
from qiattn_hw.bitstream.__main__ import main

CORE, DMA, ENGINE, ENGINE_DMA = (cell.name for cell in design.CELLS)
TOPS = {handoff.CORE_MODULE: "qiattn_core", handoff.ENGINE_MODULE: "qiattn_engine"}
COMMAND = [sys.executable, "-m", "qiattn_hw.bitstream"]
PRODUCTS = ["qiattn.bit", "qiattn.hwh", "qiattn.json"]

# The pins of AMD's IP that this design must connect, as PYNQ's base.tcl spells them.
IP_PINS = {
    "processing_system7": "DDR FIXED_IO FCLK_CLK0 FCLK_CLK1 FCLK_RESET0_N IRQ_F2P M_AXI_GP0"
    " M_AXI_GP0_ACLK" + "".join(f" S_AXI_HP{n} S_AXI_HP{n}_ACLK" for n in range(4)),
    "proc_sys_reset": "slowest_sync_clk ext_reset_in interconnect_aresetn peripheral_aresetn",
    "axi_dma": "S_AXI_LITE M_AXI_MM2S M_AXI_S2MM M_AXIS_MM2S S_AXIS_S2MM s_axi_lite_aclk"
    " m_axi_mm2s_aclk m_axi_s2mm_aclk axi_resetn mm2s_introut s2mm_introut M_AXI_SG m_axi_sg_aclk"
    " mm2s_prmry_reset_out_n s2mm_prmry_reset_out_n",
    "axis_dwidth_converter": "aclk aresetn S_AXIS M_AXIS",
    "xlconstant": "dout",
    "axi_interconnect": "ACLK ARESETN",
    "xlconcat": "dout",
}


@pytest.fixture(scope="module")
def path_with_vivado(tmp_path_factory):
    tclsh = shutil.which("tclsh")
    assert tclsh, "tclsh is needed (Debian, Ubuntu: apt install tcl)"
    script = Path(__file__).with_name("vivado_stand_in.tcl")
    vivado = tmp_path_factory.mktemp("AMD tools") / "vivado"
    vivado.write_text(f'#!/bin/sh\nexec {shlex.join([tclsh, str(script)])} "$@"\n')
    vivado.chmod(0o755)
    return f"{vivado.parent}{os.pathsep}{os.environ['PATH']}"


class Built:
    """A default build by the real command, in a folder that Vivado would refuse."""

    def __init__(self, checkout, path):
        env = os.environ | {"PATH": path}
        self.done = subprocess.run(
            COMMAND, cwd=checkout, env=env, capture_output=True, text=True, timeout=300
        )
        assert self.done.returncode == 0, self.done.stderr
        self.folder = checkout / "build"
        self.work = self.folder / "qiattn.vivado"
        self.record = [row.split("\t") for row in (self.work / "calls.tsv").read_text().split("\n")]
        self.config = read_handoff(self.folder / "qiattn.hwh")
        self.wires, self.buses = self.calls("connect_bd_net"), self.calls("connect_bd_intf_net")

    def calls(self, command):
        return [words[1:] for words in self.record if words[0] == command]


@pytest.fixture(scope="module")
def built(tmp_path_factory, path_with_vivado):
    return Built(tmp_path_factory.mktemp("Zoë's [new] $designs {1"), path_with_vivado)


@pytest.fixture(scope="module")
def modules(built):
    """Each wrapper as Yosys reads it, around the ports of the generated core or engine."""
    found = {}
    for name, top in TOPS.items():
        script = (
            f"read_verilog -lib {top}.v; read_verilog {name}.v;"
            f" hierarchy -check -top {name}; write_json ports.json"
        )
        tools.run([tools.find("yosys").path, "-q", "-p", script], cwd=built.work, timeout_s=120)
        read = json.loads((built.work / "ports.json").read_text())["modules"]
        found[name] = read[name] | {"core_ports": read[top]["ports"]}
    return found


def interfaces(module):
    """Each interface that Vivado is told of, and the width of each of its members."""
    found = defaultdict(dict)
    for name, port in module["ports"].items():
        _, interface, member = module["netnames"][name]["attributes"]["X_INTERFACE_INFO"].split()
        found[interface][member] = len(port["bits"])
    return found


@pytest.fixture
def run(tmp_path, monkeypatch, path_with_vivado):
    """Runs the command over an earlier build's files. The Verilog is left out, for speed."""
    monkeypatch.setenv("PATH", path_with_vivado)
    monkeypatch.setattr(wrapper, "sources", lambda: {"empty.v": ""})
    for name in [*PRODUCTS, "qiattn_timing.rpt"]:
        (tmp_path / name).write_text("earlier")

    def run(*options, **outcome):
        env = {f"STAND_IN_{name.upper()}": value for name, value in outcome.items()}
        return CliRunner().invoke(main, ["--folder", str(tmp_path), *options], env=env)

    return run


def products_in(folder):
    return [path for name in PRODUCTS for path in folder.glob(name)] + [*folder.rglob("*.bit")]


def assert_ends(pid_file):
    command = ["ps", "-o", "stat=", "-p", pid_file.read_text().strip()]
    deadline = time.monotonic() + 10
    while subprocess.run(command, capture_output=True, text=True).stdout.strip()[:1] not in "Z":
        assert time.monotonic() < deadline, "one of Vivado's runs is still going"
        time.sleep(0.05)


def test_a_build_leaves_the_overlay_and_reports_the_real_clock(built):
    reports = [f"qiattn_{kind}.rpt" for kind in ("timing", "utilization", "drc")]
    assert {*PRODUCTS, *reports, "qiattn.log"} <= {path.name for path in built.folder.iterdir()}
    assert "142.857 MHz (150 asked for)" in built.done.stdout
    assert "setup 0.412 ns, hold 0.021 ns" in built.done.stdout
    assert "placing and routing" in built.done.stderr
    assert "Warning" not in built.done.stderr
    record = json.loads((built.folder / "qiattn.json").read_text())
    assert (record["board"], record["lanes"], record["vivado"]) == ("pynq-z2", 4, "2024.1")


@pytest.mark.parametrize(
    ("variables", "options"),
    [([], []), (["BOARD=pynq-z1", "MHZ=100"], ["--board", "pynq-z1", "--mhz", "100"])],
)
def test_make_passes_on_the_board_and_the_clock(variables, options):
    command = ["make", "--dry-run", "--old-file=.venv/.installed", "bitstream", *variables]
    env = {"PATH": os.environ["PATH"]}  # an outer make's own variables stay out
    printed = subprocess.check_output(
        command, cwd=Path(__file__).parents[2], env=env, text=True, timeout=30
    )
    assert printed.partition(" -m ")[2].split() == [COMMAND[-1], *options]


def test_the_chip_and_its_plls_are_the_boards(built):
    assert built.calls("create_project")[0][-2:] == ["-part", "xc7z020clg400-1"]
    # As in the designs that PYNQ's images boot from.
    booted = {
        "PCW_CRYSTAL_PERIPHERAL_FREQMHZ": "50",
        "PCW_ARMPLL_CTRL_FBDIV": "26",
        "PCW_DDRPLL_CTRL_FBDIV": "21",
        "PCW_IOPLL_CTRL_FBDIV": "20",
        "PCW_FCLK0_PERIPHERAL_CLKSRC": "IO PLL",
    }
    assert {name: built.config["ps", name] for name in booted} == booted
    assert built.config["ps", "PCW_OVERRIDE_BASIC_CLOCK"] == "1"


def test_steps_run_in_order_with_no_ip_version_pinned(built):
    steps = "create_project validate_bd_design generate_target launch_runs open_run write_bitstream"
    commands = [words[0] for words in built.record]
    assert sorted(steps.split(), key=commands.index) == steps.split()
    assert built.calls("launch_runs") == [["synth_1"], ["impl_1"]]
    assert {call[3].count(":") for call in built.calls("create_bd_cell") if call[1] == "ip"} == {2}


def test_every_pin_connected_exists_and_no_input_is_open(built, modules):
    pins = {call[-1] for call in built.calls("create_bd_intf_port")}
    for _, _, _, kind, cell in built.calls("create_bd_cell"):
        ip = kind.split(":")[-1]
        names = [*interfaces(modules[kind])] if kind in modules else IP_PINS[ip].split()
        for side in "SM":
            for index in range(int(built.config.get((cell, f"NUM_{side}I"), 0))):
                names += [f"{side}{index:02}_{pin}" for pin in ("AXI", "ACLK", "ARESETN")]
        names += [f"In{index}" for index in range(int(built.config.get((cell, "NUM_PORTS"), 0)))]
        pins |= {f"{cell}/{name}" for name in names}

    ends = Counter([load for _, load in built.wires] + [end for bus in built.buses for end in bus])
    unused = {f"{DMA}/{way}_prmry_reset_out_n" for way in ("mm2s", "s2mm")}
    unused.add("control_reset/interconnect_aresetn")
    assert {*ends, *(driver for driver, _ in built.wires)} == pins - unused
    assert set(ends.values()) == {1}


def test_only_the_dmas_registers_have_the_slower_clock(built):
    for driver, load in built.wires:
        assert load.lower().endswith("clk") == driver.startswith("ps/FCLK_CLK")
        assert load.lower().endswith("resetn") == ("reset" in driver)
    slow = {load for driver, load in built.wires if driver == "ps/FCLK_CLK1"}
    assert slow == {
        "control_reset/slowest_sync_clk",
        *(f"{dma}/s_axi_lite_aclk" for dma in (DMA, ENGINE_DMA)),
        *(way_out.replace("AXI", "ACLK") for way_out, to in built.buses if "S_AXI_LITE" in to),
    }
    assert built.config["ps", "PCW_FCLK1_PERIPHERAL_DIVISOR0"] == "14"


def test_the_engine_has_hp0_and_hp2_and_the_dmas_have_the_others(built):
    paths = {
        (master, slave)
        for master, entry in built.buses
        for way_out, slave in built.buses
        if re.search(r"/S0\d_AXI$", entry) and way_out.startswith(entry[:-7] + "M")
    }
    dmas = DMA, ENGINE_DMA
    assert paths == {
        *(("ps/M_AXI_GP0", f"{unit}/s_axi") for unit in (CORE, ENGINE)),
        *(("ps/M_AXI_GP0", f"{dma}/S_AXI_LITE") for dma in dmas),
        *((f"{dma}/M_AXI_MM2S", "ps/S_AXI_HP1") for dma in dmas),
        *((f"{dma}/M_AXI_{way}", "ps/S_AXI_HP3") for dma in dmas for way in ("S2MM", "SG")),
    }
    assert set(map(tuple, built.buses)) >= {
        (f"{ENGINE}/m_axi0", "ps/S_AXI_HP0"),
        (f"{ENGINE}/m_axi1", "ps/S_AXI_HP2"),
        (f"{DMA}/M_AXIS_MM2S", f"{CORE}/s_axis"),
        (f"{CORE}/m_axis", f"{DMA}/S_AXIS_S2MM"),
        (f"{ENGINE_DMA}/M_AXIS_MM2S", "widen/S_AXIS"),
        ("widen/M_AXIS", f"{ENGINE}/s_axis"),
        (f"{ENGINE}/m_axis", "narrow/S_AXIS"),
        ("narrow/M_AXIS", f"{ENGINE_DMA}/S_AXIS_S2MM"),
    }


def test_addresses_widths_and_interrupts_are_the_drivers(built, modules):
    calls = built.calls("assign_bd_address")
    mapped = {
        (c[5], c[6].split("/")[c[6].startswith("ps/")], int(c[1], 0), int(c[3], 0)) for c in calls
    }
    ports = {"Data_MM2S": 1, "Data_S2MM": 3, "Data_SG": 3}
    masters = {f"{dma}/{space}": n for dma in (DMA, ENGINE_DMA) for space, n in ports.items()}
    masters |= {f"{ENGINE}/m_axi0": 0, f"{ENGINE}/m_axi1": 2}
    assert mapped == {
        *(("ps/Data", *cell, design.ADDRESS_RANGE) for cell in design.CELLS),
        *((master, f"S_AXI_HP{port}", 0, 512 << 20) for master, port in masters.items()),
    }
    for module, bits in zip(modules.values(), (64, 128), strict=True):
        buses = interfaces(module)
        assert {1 << buses["s_axi"][name] for name in ("AWADDR", "ARADDR")} == {
            design.ADDRESS_RANGE
        }
        stream = {"TDATA": bits, "TKEEP": bits // 8, "TLAST": 1, "TVALID": 1, "TREADY": 1}
        assert buses["s_axis"] == buses["m_axis"] == stream
    assert [v for (_, name), v in built.config.items() if name.endswith("DATA_WIDTH")] == [
        "64"
    ] * 12
    sides = [(cell, f"{side}_TDATA_NUM_BYTES") for cell in ("widen", "narrow") for side in "SM"]
    assert [built.config[side] for side in sides] == ["8", "16", "16", "8"]

    lines = {f"{CORE}/irq": "core", f"{ENGINE}/irq": "engine"}
    for dma, prefix in ((DMA, ""), (ENGINE_DMA, "engine_")):
        lines |= {f"{dma}/mm2s_introut": f"{prefix}send", f"{dma}/s2mm_introut": f"{prefix}receive"}
    numbers = {lines[pin]: 61 + int(load[-1]) for pin, load in built.wires if pin in lines}
    assert numbers == design.INTERRUPTS
    assert built.config["ps", "PCW_IRQ_F2P_MODE"] == "DIRECT"  # REVERSE would count down from 91


@pytest.mark.parametrize(("name", "more"), [*zip(TOPS, ["", ":m_axi0:m_axi1"], strict=True)])
def test_a_wrapper_passes_every_port_straight_through(modules, name, more):
    module = modules[name]
    connections = module["cells"]["core"]["connections"]
    assert connections.keys() == module["core_ports"].keys()
    for port, inner in module["core_ports"].items():
        outer = module["ports"][port]
        assert outer["direction"] == inner["direction"]
        assert connections[port] == outer["bits"][: len(inner["bits"])]
    assert module["ports"].keys() - connections == {"s_axi_awprot", "s_axi_arprot", "s_axis_tkeep"}
    clock = module["netnames"]["aclk"]["attributes"]["X_INTERFACE_PARAMETER"]
    assert clock == f"ASSOCIATED_BUSIF s_axis:m_axis:s_axi{more}, ASSOCIATED_RESET aresetn"


@pytest.mark.parametrize("name", TOPS)
def test_a_wrapper_and_its_design_elaborate_as_verilog_2005(built, name):
    command = [tools.find("verilator").path, "--lint-only", "-Wall", "+1364-2005ext+v"]
    sources = [f"{name}.v", f"{TOPS[name]}.v"]
    assert set(sources) < set(built.calls("add_files")[0][-1].split())
    command += ["--top-module", name, *sources]
    assert "%Warning" not in tools.run(command, cwd=built.work, timeout_s=120)


@pytest.mark.parametrize(
    ("asked", "divisor"),
    [(250, 4), (166, 6), (150, 7), (142.857, 7), (142, 7), (140, 8), (100, 10), (90, 11), (20, 50)],
)
def test_the_clock_is_one_that_the_pll_makes(asked, divisor):
    assert boards.clock_for(asked) == (divisor,)


@pytest.mark.parametrize("asked", [0, -1, 19, 251, 150e6, float("nan")])
def test_impossible_clocks_are_refused(asked):
    with pytest.raises(InputError, match="20 to 250 MHz"):
        boards.clock_for(asked)


def test_another_board_clock_and_release_replace_the_earlier_build(run, tmp_path):
    assert run().exit_code == 0
    result = run("--board", "Pynq-Z1", "--mhz", "100", "--json", version="2022.1", setup="0.000")
    record = json.loads(result.stdout)
    assert record == json.loads((tmp_path / "qiattn.json").read_text())
    assert (record["board"], record["vivado"], record["clock_mhz"]) == ("pynq-z1", "2022.1", 100)
    assert read_handoff(tmp_path / "qiattn.hwh")["ps", "PCW_FCLK0_PERIPHERAL_DIVISOR0"] == "10"


@pytest.mark.parametrize(
    ("outcome", "message", "reported"),
    [
        ({"setup": "-0.001"}, "setup slack is -0.001 ns; try MHZ=125", True),
        ({"setup": "-1.2"}, "try MHZ=112", True),
        ({"hold": "-0.02"}, "hold slack is -0.02 ns", True),
        ({"setup": ""}, "timing was not analysed", True),
        ({"verdict": "Timing constraints are not met."}, "constraint that is not met", True),
        ({"period": "10.000"}, "timed at 10.000 ns", True),
        ({"ignore": "c_sg_length_width"}, "C_SG_LENGTH_WIDTH of dma_0 is missing", True),
        ({"ignore": "c_m_axi_s2mm_data_width"}, "C_M_AXI_S2MM_DATA_WIDTH of dma_0", True),
        ({"ignore": "PCW_S_AXI_HP2_DATA_WIDTH"}, "PCW_S_AXI_HP2_DATA_WIDTH of ps", True),
        ({"fail": "synth_1"}, "synth_1 did not finish", False),
        ({"fail": "impl_1"}, "impl_1 did not finish", False),
        ({"quit": "impl_1"}, "stopped before the end", False),
        ({"version": "2019.1"}, "2022.1 or later", False),
    ],
)
def test_a_failed_build_names_its_cause_and_leaves_no_overlay(
    run, tmp_path, outcome, message, reported
):
    result = run(**outcome)
    assert result.exit_code == 1
    assert message in result.stderr.splitlines()[-1]
    assert products_in(tmp_path) == []
    assert (tmp_path / "qiattn_timing.rpt").exists() == reported


def test_a_handoff_with_another_clock_or_address_is_refused(built, tmp_path):
    with pytest.raises(QiattnError, match="DIVISOR0 of ps is 7, not 8"):
        handoff.check(built.folder / "qiattn.hwh", boards.Clock(8))
    tree = ElementTree.parse(built.folder / "qiattn.hwh")
    tree.find(f".//MEMRANGE[@INSTANCE='{CORE}']").set("BASEVALUE", "0x40000000")
    tree.write(tmp_path / "moved.hwh")
    with pytest.raises(QiattnError, match=f"is 0x40000000, not {design.CORE.address:#x}"):
        handoff.check(tmp_path / "moved.hwh", boards.Clock(7))


def test_a_build_that_cannot_start_keeps_the_earlier_overlay(run, tmp_path, monkeypatch):
    assert "20 to 250 MHz" in run("--mhz", "1000").stderr
    assert "pynq-z2" in run("--board", "zcu104").stderr
    with filelock.FileLock(tmp_path / "qiattn.lock"):
        assert "another build is running" in run().stderr
    monkeypatch.setenv("PATH", str(tmp_path))
    result = run()
    assert result.exit_code == 1
    assert result.stderr.startswith("Error: Vivado is needed")
    assert {(tmp_path / name).read_text() for name in PRODUCTS} == {"earlier"}


def test_a_hung_vivado_is_stopped_with_its_runs(run, tmp_path):
    assert "did not finish in 2 s" in run("--timeout", "2", hang="synth_1").stderr
    assert products_in(tmp_path) == []
    assert_ends(tmp_path / "qiattn.vivado/run.pid")


def test_ending_the_command_stops_vivado(tmp_path, path_with_vivado):
    env = os.environ | {"PATH": path_with_vivado, "STAND_IN_HANG": "impl_1"}
    with subprocess.Popen(COMMAND, cwd=tmp_path, env=env, stderr=subprocess.PIPE) as process:
        assert any(b"hanging" in line for line in process.stderr)
        process.send_signal(signal.SIGTERM)
        assert process.wait(timeout=30) == 1
    assert products_in(tmp_path / "build") == []
    assert_ends(tmp_path / "build/qiattn.vivado/run.pid")
