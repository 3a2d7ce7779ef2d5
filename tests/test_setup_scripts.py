"""The scripts behind `make setup`, run on a PATH of made-up tools."""

import shutil
import subprocess
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parents[1] / "scripts"
RECENT = {"c++": "", "verilator": "echo Verilator 5.036 2025-04-27", "yosys": "echo Yosys 0.100+1"}
OLD_VERILATOR = {**RECENT, "verilator": "echo Verilator 5.006 2023-01-22"}


@pytest.fixture
def run(tmp_path):
    def run(script, programs, *arguments):
        for name in ("awk", "ln", "mkdir"):
            (tmp_path / name).symlink_to(shutil.which(name))
        for name, body in programs.items():
            (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
            (tmp_path / name).chmod(0o755)
        command = [SCRIPTS / script, *arguments, tmp_path / "prefix"]
        env = {"PATH": str(tmp_path)}
        return subprocess.run(command, env=env, capture_output=True, text=True, timeout=30)

    return run


def test_recent_tools_on_path_are_enough(run, tmp_path):
    assert run("setup-tools.sh", RECENT).returncode == 0
    assert not (tmp_path / "prefix").exists()


def test_only_a_tool_that_is_too_old_is_fetched_and_preferred(run, tmp_path):
    result = run("setup-tools.sh", {**OLD_VERILATOR, "mamba": 'echo "$@"'})
    assert result.stdout.endswith("-c conda-forge verilator>=5.036\n")
    assert [link.name for link in (tmp_path / "prefix/chosen").iterdir()] == ["verilator"]


@pytest.mark.parametrize(
    ("script", "programs", "arguments", "advice"),
    [
        ("setup-tools.sh", {}, [], "Install a C++ compiler"),
        ("setup-tools.sh", OLD_VERILATOR, [], "Install micromamba, mamba or conda"),
        ("setup-venv.sh", {}, ["python3"], "Install Python 3.11"),
        (
            "setup-venv.sh",
            {"python3": 'case "$2" in *venv*) exit 1;; esac'},
            ["python3"],
            "Install Python's venv module",
        ),
    ],
)
def test_a_missing_prerequisite_is_one_line(run, script, programs, arguments, advice):
    result = run(script, programs, *arguments)
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert line.startswith(advice)
