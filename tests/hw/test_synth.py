"""Area and logic delay. Yosys's figures are repeatable, so they can be held to their targets."""

from qiattn.geometry import Geometry
from qiattn_hw.synth import estimate_core, hidden_paths


def test_eight_lanes(tmp_path):
    build = estimate_core(Geometry(lanes=8), tmp_path)
    assert 0.95 * 8 / build.luts * 1000 >= 1.6
    assert 1 < build.logic_ns <= 3.4
    # Exact, because a multiplier that no longer fits one DSP, or falls out into LUTs, changes it.
    assert build.dsps == 44
    assert build.bram36 == 32
    assert build.share_of("xc7z010") < 1
    assert build.share_of("xc7z020") < 0.5


def test_logic_behind_a_cell_without_arcs_is_found():
    def netlist(reader, port):
        ram = {"type": "RAM32M", "connections": {"DOA": [7]}, "port_directions": {"DOA": "output"}}
        user = {"type": reader, "connections": {port: [7]}, "port_directions": {port: "input"}}
        return {"cells": {"ram": ram, "user": user}}

    timing = "Warning: Module 'RAM32M' has no timing arcs!"
    assert hidden_paths(netlist("FDRE", "D"), timing) == []
    assert hidden_paths(netlist("FDRE", "CE"), timing) == ["RAM32M"]
    assert hidden_paths(netlist("LUT2", "I0"), timing) == ["RAM32M"]
