"""The packaged core, used as a colleague would: with FuseSoC, Icarus and a C compiler."""

import os
import shutil
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from qiattn import QiattnError
from qiattn.cli import main
from qiattn_hw import tools

BUILDS = {
    "whole": ["--lanes", "8"],
    "tiny": ["--lanes", "1", "--max-row", "64", "--softmax-only"],
}


def package(folder, name, *options):
    return CliRunner().invoke(main, ["package", "-o", str(folder), "--name", name, *options])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ip") / "two cores"
    for name, options in BUILDS.items():
        assert package(folder, name, *options).exit_code == 0
    return folder


@pytest.fixture
def fusesoc(tmp_path, monkeypatch):
    (tmp_path / "verilator").symlink_to(tools.find("verilator").path)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    for variable in ("XDG_CONFIG_HOME", "XDG_CACHE_HOME", "XDG_DATA_HOME"):
        monkeypatch.setenv(variable, str(tmp_path))

    def run(folder, target, name):
        command = [Path(sys.executable).with_name("fusesoc"), "--cores-root", folder, "run"]
        return tools.run([*command, "--target", target, name], cwd=tmp_path, timeout_s=300)

    return run


@pytest.mark.parametrize("name", BUILDS)
def test_its_testbench_passes_with_no_unknown_output(folder, name, fusesoc):
    assert "PASS" in fusesoc(folder, "sim", name)
    assert "%Warning" not in fusesoc(folder, "lint", name)


@pytest.mark.parametrize(
    ("file", "old", "new", "complaint"),
    [
        ("tiny_replies.hex", "3c00", "3c01", "reply beat 0"),
        ("tiny.v", "`define QIATTN_FOUR_STATES", "", "an output is unknown"),
        ("tiny_tb.v", "m_ready <= $random(seed) % 4 != 0", "m_ready <= 0", "only 0 of"),
    ],
)
def test_its_testbench_can_fail(folder, tmp_path, fusesoc, file, old, new, complaint):
    spoiled = shutil.copytree(folder, tmp_path / "spoiled")
    (spoiled / file).write_text((folder / file).read_text().replace(old, new, 1))
    with pytest.raises(QiattnError, match=complaint):
        fusesoc(spoiled, "sim", "tiny")


def test_two_builds_share_a_design_and_a_program(folder, tmp_path):
    sources = [folder / f"{name}.v" for name in BUILDS]
    tools.run(["iverilog", "-g2005", "-o", tmp_path / "both", *sources], timeout_s=120)
    program = tmp_path / "both.c"
    program.write_text(
        '#include "whole.h"\n#include "tiny.h"\n'
        "int main(void) { return WHOLE_LANES != 8 || TINY_MAX_ROW != 64 || !TINY_SOFTMAX_ONLY"
        " || QI_TILE_MAGIC != 0xFE51 || QI_REG_GEOMETRY != 8; }\n"
    )
    tools.run(["cc", "-Werror", "-I", folder, program], cwd=tmp_path, timeout_s=60)
    assert tools.run([tmp_path / "a.out"], timeout_s=60) == ""


def test_it_has_the_licence(folder):
    licence = Path(__file__).parents[2] / "LICENSE"
    assert (folder / "tiny_LICENSE.txt").read_text() == licence.read_text()


def test_an_edited_file_is_kept_unless_it_is_to_be_replaced(folder, tmp_path):
    edited = tmp_path / "tiny_tb.v"
    edited.write_text("mine")
    refused = package(tmp_path, "tiny", *BUILDS["tiny"])
    assert "tiny_tb.v exists and differs" in refused.output
    assert [*tmp_path.iterdir()] == [edited]
    assert package(tmp_path, "tiny", *BUILDS["tiny"], "--replace").exit_code == 0
    assert edited.read_text() == (folder / edited.name).read_text()
