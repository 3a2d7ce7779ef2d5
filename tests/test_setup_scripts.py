"""The set-up that `make` does, run on a PATH of made-up programs."""

import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
TOOLS = ["setup-tools.sh", "prefix", "verilator>=5.036", "yosys>=0.60"]
SYSTEM = ["setup-system.sh", "g++", "tcl", "qemu-system-arm"]
PYTHON = ["setup-python.sh", "3.14", "prefix"]

RECENT = {"verilator": "echo Verilator 5.036 2025-04-27", "yosys": "echo Yosys 0.100+1"}
OLD_VERILATOR = {**RECENT, "verilator": "echo Verilator 5.006 2023-01-22"}
AS_ROOT, AS_USER = {"id": "echo 0"}, {"id": "echo 1000"}
SUDO = {"sudo": 'echo sudo; "$@"'}
APT = {"apt-get": 'echo "$@"; case "$*" in *install*) ln -s id tclsh; ln -s id c++;; esac'}
NO_VENV_MODULE = {"python3.14": 'case "$2" in *venv*) exit 1;; esac'}


def make_up(folder, programs):
    for name, body in programs.items():
        (folder / name).write_text(f"#!/bin/sh\n{body}\n")
        (folder / name).chmod(0o755)


@pytest.fixture
def run(tmp_path):
    for name in ("awk", "env", "ln", "mkdir", "touch"):
        (tmp_path / name).symlink_to(shutil.which(name))

    def run(command, programs):
        make_up(tmp_path, programs)
        env = {"PATH": f"{tmp_path}:{ROOT / 'scripts'}"}
        return subprocess.run(
            command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=30
        )

    return run


def test_recent_tools_on_path_are_enough(run, tmp_path):
    assert run(TOOLS, RECENT).returncode == 0
    assert not (tmp_path / "prefix").exists()


def test_only_a_tool_that_is_too_old_is_fetched_and_preferred(run, tmp_path):
    result = run(TOOLS, {**OLD_VERILATOR, "mamba": 'echo "$@"'})
    assert result.stdout.endswith("-c conda-forge verilator>=5.036\n")
    assert [link.name for link in (tmp_path / "prefix/chosen").iterdir()] == ["verilator"]


@pytest.mark.parametrize(
    ("named", "on_path", "used"),
    [
        ([], ["python3.14"], "python3.14"),
        (["mine"], ["python3.14", "mine"], "mine"),
        ([], [], "python"),
    ],
)
def test_conda_gives_a_python_only_if_path_has_none(run, tmp_path, named, on_path, used):
    says_its_name = '[ "$1" = -c ] || echo "${0##*/}" "$@"'
    (from_conda := tmp_path / "prefix/base/bin").mkdir(parents=True)
    make_up(from_conda, {"python": says_its_name})
    result = run([*PYTHON, *named], dict.fromkeys([*on_path, "mamba"], says_its_name))
    assert result.stdout.endswith(f"{used} -m venv prefix\n")
    assert ("-c conda-forge python=3.14" in result.stdout) == (not on_path)


def test_a_machine_that_lacks_nothing_needs_no_apt(run):
    result = run(SYSTEM, dict.fromkeys(["c++", "tclsh", "qemu-system-arm"], ""))
    assert (result.returncode, result.stdout) == (0, "")


@pytest.mark.parametrize(("user", "uses_sudo"), [(AS_ROOT, False), (AS_USER, True)])
def test_only_missing_packages_are_installed(run, user, uses_sudo):
    result = run(SYSTEM, {**user, **SUDO, **APT, "qemu-system-arm": ""})
    assert result.returncode == 0
    assert result.stdout.endswith(" install --no-install-recommends g++ tcl\n")
    assert ("sudo" in result.stdout) == uses_sudo


@pytest.mark.parametrize(
    ("package", "programs"),
    [
        ("perl", {"perl": "exit 2"}),
        ("libnewlib-arm-none-eabi", {"arm-none-eabi-gcc": "echo libc.a"}),
    ],
)
def test_a_program_without_its_library_is_not_enough(run, package, programs):
    assert run(["setup-system.sh", package], programs).stderr.endswith(f": {package}\n")


@pytest.mark.parametrize(
    ("command", "programs", "advice"),
    [
        (SYSTEM, {}, "Install this system's equivalents of these Debian packages: g++ tcl qemu"),
        (SYSTEM, {**AS_USER, **APT}, "Run as root: apt-get update && apt-get install g++ tcl"),
        (SYSTEM, {**AS_USER, **APT, "sudo": "exit 1"}, "Run as root"),
        (SYSTEM, {**AS_ROOT, **APT}, "installed, but cannot be used: qemu-system-arm"),
        (TOOLS, OLD_VERILATOR, "Install micromamba, mamba or conda"),
        (PYTHON, NO_VENV_MODULE, "Install Python 3.14 with its venv module and libpython, or"),
        ([*PYTHON, "python3.14"], NO_VENV_MODULE, "Install python3.14 with its venv module"),
    ],
)
def test_what_cannot_be_installed_is_one_line(run, command, programs, advice):
    result = run(command, programs)
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert advice in line


def test_the_demo_installs_its_share_and_the_tests_add_the_rest(run, tmp_path):
    for name in ("Makefile", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, tmp_path)
    for name in ("scripts", ".venv", ".board", ".armhf"):
        (tmp_path / name).mkdir()
    scripts = [f"scripts/{script.name}" for script in ROOT.glob("scripts/*.sh")]
    make_up(tmp_path, {"qiattn": "", "pytest": "", **dict.fromkeys(scripts, 'echo "$@"')})

    def installed_by(*arguments):
        result = run([shutil.which("make"), "--silent", *arguments], {})
        assert result.returncode == 0, result.stderr
        return {word.partition(">=")[0] for word in result.stdout.split() if "/" not in word}

    for_demo = {"g++", "perl", "verilator", "demo"}
    assert installed_by("demo") == for_demo
    assert {"dev", "yosys", "qemu-system-arm"} <= installed_by("test")
    assert not {"demo", "dev"} & installed_by("demo", "test")
