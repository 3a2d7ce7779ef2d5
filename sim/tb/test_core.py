"""Builds the core for each lane count, and runs the cocotb testbenches on it."""

import pytest

from qiattn.geometry import LANE_COUNTS, Geometry
from qiattn_hw.verilog import TOP, generate

BENCHES = ["tb_tiles", "tb_faults", "tb_registers"]


@pytest.mark.parametrize("lanes", LANE_COUNTS)
def test_core(lanes, run_benches):
    verilog = generate(Geometry(lanes=lanes))
    ran, failed = run_benches(f"lanes{lanes}", TOP, verilog, BENCHES, seed=lanes)
    assert ran > 0
    assert failed == 0
