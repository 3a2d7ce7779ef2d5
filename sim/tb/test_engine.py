"""Builds the engine, and runs the cocotb testbenches on it."""

from qiattn_hw.engine.verilog import TOP
from qiattn_sim import build

BENCHES = ["tb_engine_tiles", "tb_engine_faults", "tb_engine_registers"]


def test_engine(run_benches):
    verilog = build.verilog(build.ENGINE).read_text()
    ran, failed = run_benches("engine", TOP, verilog, BENCHES, seed=1)
    assert ran > 0
    assert failed == 0


def test_no_output_is_unknown_on_icarus(run_benches):
    verilog, benches = build.verilog(build.ENGINE).read_text(), ["tb_engine_unknowns"]
    assert run_benches("engine-icarus", TOP, verilog, benches, seed=1, simulator="icarus") == (1, 0)
