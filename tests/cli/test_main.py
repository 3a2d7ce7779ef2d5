import subprocess
import sys

import pytest

OPTIONAL = ["torch", "transformers", "amaranth", "platformdirs", "matplotlib"]


def run_without_extras(*arguments):
    """Run the command in a process where the optional packages cannot be imported."""
    code = f"import sys; sys.modules.update(dict.fromkeys({OPTIONAL})); import qiattn.__main__"
    return subprocess.run(
        [sys.executable, "-c", code, *arguments], capture_output=True, text=True, timeout=60
    )


def test_help_needs_no_extra():
    result = run_without_extras("--help")
    assert result.returncode == 0
    assert "generate" in result.stdout


@pytest.mark.parametrize(
    ("arguments", "extra"),
    [
        (["generate", "model", "prompt"], "torch"),
        (["generate", "model", "prompt", "--backend", "rtl"], "rtl"),
        (["verilog", "-o", "-"], "rtl"),
    ],
)
def test_a_missing_extra_is_one_line_with_the_install_command(arguments, extra):
    result = run_without_extras(*arguments)
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert f'pip install ".[{extra}]"' in line
