import sys

import pytest

from qiattn.geometry import Geometry
from qiattn_hw import tools
from qiattn_hw.engine.verilog import TOP as ENGINE_TOP
from qiattn_hw.verilog import TOP, generate
from qiattn_sim.build import WAIVERS


def lint(source, top):
    command = [tools.find("verilator").path, "--lint-only", "-Wall", "--top-module", top]
    return tools.run([*command, "+1364-2005ext+v", WAIVERS, source], timeout_s=120)


@pytest.mark.parametrize("geometry", [Geometry(lanes=1, max_row=1), Geometry(lanes=16)], ids=str)
def test_lint_is_clean_as_verilog_2005(geometry, tmp_path):
    source = tmp_path / f"{TOP}.v"
    source.write_text(generate(geometry))
    assert "%Warning" not in lint(source, TOP)


def test_the_command_writes_an_engine_that_lints_clean(tmp_path):
    source = tmp_path / f"{ENGINE_TOP}.v"
    tools.run([sys.executable, "-m", "qiattn", "verilog", "--engine", "-o", source], timeout_s=300)
    assert "%Warning" not in lint(source, ENGINE_TOP)
