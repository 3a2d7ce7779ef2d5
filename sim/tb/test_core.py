"""Builds the core for each lane count, and runs the cocotb testbenches on it."""

import os
from pathlib import Path

import pytest
from cocotb_tools.runner import get_results, get_runner

from qiattn.geometry import LANE_COUNTS, Geometry
from qiattn_hw import tools
from qiattn_hw.verilog import TOP, generate
from qiattn_sim.build import WAIVERS, make_variables

HERE = Path(__file__).parent
BUILD = HERE.parents[1] / "build" / "sim"
BENCHES = ["tb_tiles", "tb_faults", "tb_registers"]


@pytest.mark.parametrize("lanes", LANE_COUNTS)
def test_core(lanes, monkeypatch, tmp_path):
    folder = BUILD / f"lanes{lanes}"
    folder.mkdir(parents=True, exist_ok=True)
    source, text = folder / f"{TOP}.v", generate(Geometry(lanes=lanes))
    if not source.exists() or source.read_text() != text:
        source.write_text(text)

    # cocotb looks on PATH. Verilator's own folder may hold another Python, so link just the tool.
    (tmp_path / "verilator").symlink_to(tools.find("verilator").path)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("MAKEFLAGS", f"{make_variables()} OPT_FAST=-O1")
    monkeypatch.syspath_prepend(HERE)
    runner = get_runner("verilator")
    runner.build(
        sources=[WAIVERS, HERE / "ports.vlt", source],
        hdl_toplevel=TOP,
        build_dir=folder,
        build_args=["--no-public-flat-rw", "-Wno-fatal"],
        timescale=("1ns", "1ps"),
    )
    results = runner.test(
        test_module=BENCHES,
        hdl_toplevel=TOP,
        hdl_toplevel_lang="verilog",
        seed=lanes,
        # The RAMs start with noise in them, on which no result may depend.
        plusargs=["+verilator+rand+reset+2", f"+verilator+seed+{lanes}"],
    )
    ran, failed = get_results(results)
    assert ran > 0
    assert failed == 0
