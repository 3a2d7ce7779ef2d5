"""What all the commands have in common."""

import re
import sys
from importlib.metadata import packages_distributions, requires

import click
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from qiattn.cli import main
from running import BOARD_PYTHON, invoke, run

# Each reaches all of its imports before it finds that its input does not exist.
NEEDY = [
    ("generate ./absent prompt", "torch"),
    ("verilog --lanes 1 --max-row 1 -o -", "rtl"),
    ("eval ./absent --text absent", "quality"),
    ("calibrate ./absent --text absent", "quality"),
    ("bench ./absent", "testbed"),
    ("project tinyllama --link absent", "testbed"),
    ("sweep absent", "testbed"),
    ("report absent", "testbed"),
    ("norms ./absent", "norms"),
    (f"qvit train {__file__}", "qvit"),
    ("demo ./absent", "demo"),
]


def distributions_of(name, extras=(), found=None):
    """All that pip would install for a requirement."""
    found = set() if found is None else found
    if (key := (canonicalize_name(name), *sorted(extras))) not in found:
        found.add(key)
        for wanted in map(Requirement, requires(name) or ()):
            marker = wanted.marker
            if not marker or any(marker.evaluate({"extra": each}) for each in ("", *extras)):
                distributions_of(wanted.name, wanted.extras, found)
    return {key[0] for key in found}


@pytest.fixture
def run_with_only(tmp_path):
    """Runs code in a process that can import only what these extras install."""

    def run_with_only(extras, code, *arguments):
        installed = distributions_of("qiattn", extras)
        hidden = [
            package
            for package, owners in packages_distributions().items()
            if not installed & set(map(canonicalize_name, owners))
        ]
        hide = f"import sys; sys.modules |= dict.fromkeys({hidden}) | sys.modules"
        return run(sys.executable, "-c", f"{hide}; {code}", *arguments, cwd=tmp_path)

    return run_with_only


def test_help_needs_no_extra(run_with_only):
    result = run_with_only([], "import qiattn.__main__", "--help")
    assert result.returncode == 0
    assert "generate" in result.stdout


@pytest.mark.parametrize(
    ("command", "extra"), [*NEEDY, ("generate model prompt --backend rtl", "rtl,torch")]
)
def test_a_missing_extra_is_one_line_with_the_install_command(run_with_only, command, extra):
    result = run_with_only([], "import qiattn.__main__", *command.split())
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert re.search(rf'python\S* -m pip install "qiattn\[{extra}(,rtl)?\]"$', line)


@pytest.mark.parametrize(("command", "extra"), NEEDY)
def test_the_extra_that_is_named_is_enough(run_with_only, command, extra):
    result = run_with_only([extra], "import qiattn.__main__", *command.split())
    if result.returncode:
        (line,) = result.stderr.splitlines()
        assert "absent" in line or __file__ in line


@pytest.mark.parametrize("extra", ["torch", "qvit"])
def test_importing_without_the_extra_names_it(run_with_only, extra):
    code = f"pass\ntry: import qiattn.{extra}\nexcept ImportError as error: print(error)"
    assert f'pip install "qiattn[{extra}]"' in run_with_only([], code).stdout


def test_python_3_10_is_named_where_no_install_would_help():
    result = run(BOARD_PYTHON, "-m", "qiattn", "generate", "model", "prompt")
    assert "install qiattn[torch] under Python 3.14 or later" in result.stderr


@pytest.mark.parametrize("arguments", [["absent"], ["--absent"], ["eval"], ["qvit", "train"]])
def test_a_mistake_in_the_arguments_is_one_line(arguments):
    (line,) = invoke(*arguments, code=2).splitlines()
    assert re.fullmatch(r"Error: .+ \(see .+ --help\)", line)


def test_a_group_without_a_command_lists_them():
    assert "\n  train " in invoke("qvit", code=2)


def test_every_command_has_json():
    def leaves(command):
        inner = command.commands.values() if isinstance(command, click.Group) else ()
        return [leaf for each in inner for leaf in leaves(each)] or [command]

    assert [c.name for c in leaves(main) if ["--json"] not in [p.opts for p in c.params]] == []
