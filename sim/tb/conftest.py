"""Builds a design with Verilator or Icarus, and runs cocotb testbenches on it."""

import os
from pathlib import Path

import pytest
from cocotb_tools.runner import get_results, get_runner

from qiattn_hw import tools
from qiattn_sim.build import make_variables

HERE = Path(__file__).parent
BUILD = HERE.parents[1] / "build" / "sim"


@pytest.fixture
def run_benches(monkeypatch, tmp_path):
    # cocotb looks on PATH. Verilator's own folder may hold another Python, so link just the tool.
    (tmp_path / "verilator").symlink_to(tools.find("verilator").path)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("MAKEFLAGS", f"{make_variables()} OPT_FAST=-O1")
    monkeypatch.syspath_prepend(HERE)

    def run(name, top, verilog, benches, seed, simulator="verilator"):
        """Gives the counts of tests that ran and that failed."""
        folder = BUILD / name
        folder.mkdir(parents=True, exist_ok=True)
        source = folder / f"{top}.v"
        if not source.exists() or source.read_text() != verilog:
            source.write_text(verilog)
        runner, is_verilator = get_runner(simulator), simulator == "verilator"
        runner.build(
            sources=[HERE / "ports.vlt", source] if is_verilator else [source],
            hdl_toplevel=top,
            build_dir=folder,
            build_args=["--no-public-flat-rw", "-Wno-fatal"] if is_verilator else [],
            timescale=("1ns", "1ps"),
        )
        results = runner.test(
            test_module=benches,
            hdl_toplevel=top,
            hdl_toplevel_lang="verilog",
            seed=seed,
            # The RAMs start with noise in them, on which no result may depend.
            plusargs=["+verilator+rand+reset+2", f"+verilator+seed+{seed}"],
        )
        return get_results(results)

    return run
