import pytest

from qiattn.geometry import Geometry
from qiattn_hw import tools
from qiattn_hw.verilog import TOP, generate
from qiattn_sim.build import WAIVERS


@pytest.mark.parametrize("geometry", [Geometry(lanes=1, max_row=1), Geometry(lanes=16)], ids=str)
def test_lint_is_clean_as_verilog_2005(geometry, tmp_path):
    source = tmp_path / f"{TOP}.v"
    source.write_text(generate(geometry))
    command = [tools.find("verilator").path, "--lint-only", "-Wall", "--top-module", TOP]
    output = tools.run([*command, "+1364-2005ext+v", WAIVERS, source], timeout_s=120)
    assert "%Warning" not in output
