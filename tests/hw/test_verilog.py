import sys

import pytest

import qiattn
from qiattn import InputError
from qiattn.geometry import Geometry
from qiattn_hw import tools
from qiattn_hw.engine.verilog import TOP as ENGINE_TOP
from qiattn_hw.verilog import TOP, generate


def lint(*sources):
    command = [tools.find("verilator").path, "--lint-only", "-Wall", "+1364-2005ext+v"]
    return tools.run([*command, *sources], timeout_s=120)


@pytest.mark.parametrize("geometry", [Geometry(lanes=1, max_row=1), Geometry(lanes=16)], ids=str)
def test_lint_is_clean_as_verilog_2005(geometry, tmp_path):
    source = tmp_path / f"{TOP}.v"
    source.write_text(generate(geometry))
    assert "%Warning" not in lint(source)


def test_the_command_writes_an_engine_that_lints_clean(tmp_path):
    source = tmp_path / f"{ENGINE_TOP}.v"
    tools.run([sys.executable, "-m", "qiattn", "verilog", "--engine", "-o", source], timeout_s=300)
    assert "%Warning" not in lint(source)


def test_the_command_in_a_files_head_makes_it_again(tmp_path):
    text = generate(Geometry(lanes=2, max_row=40, softmax_only=True), "tiny")
    licence, title, command, *_ = text.splitlines()
    assert licence == "// SPDX-License-Identifier: Apache-2.0"
    assert f"qiattn {qiattn.__version__}, the 2-lane core: softmax on rows of up to 40" in title
    tools.run([sys.executable, "-m", *command.split(": ")[1].split()], cwd=tmp_path, timeout_s=120)
    assert (tmp_path / "tiny.v").read_text() == text


@pytest.mark.parametrize("name", ["", "8bit", "my-core", "../up", "é", "x" * 65, "module", "logic"])
def test_a_bad_name_is_refused(name):
    with pytest.raises(InputError, match="name"):
        generate(Geometry(), name)
