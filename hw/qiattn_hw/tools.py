"""Finding and running Verilator and Yosys."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from qiattn.errors import MissingToolError, QiattnError

#: Older Verilators ignore cocotb's writes without a word.
OLDEST = {"verilator": "5.036", "yosys": "0.60"}
_ERROR_LINES = 20
_DEBIAN_PACKAGES = {
    "cc": "gcc",
    "c++": "g++",
    "arm-none-eabi-gcc": "gcc-arm-none-eabi libnewlib-arm-none-eabi",
}


class Tool(NamedTuple):
    """An installed program."""

    path: Path
    version: str


@cache
def find(name: str) -> Tool:
    """The first recent enough copy: on PATH, beside this Python, or where `make setup` puts it."""
    folders = [*os.get_exec_path(), Path(sys.executable).parent, Path(sys.prefix, "../.tools/bin")]
    too_old = ""
    for folder in folders:
        if found := shutil.which(name, path=str(folder)):
            version = re.search(r"\d+\.\d+", run([found, "--version"], timeout_s=60))
            if version and _numbers(version[0]) >= _numbers(OLDEST[name]):
                return Tool(Path(found).resolve(), version[0])
            too_old = f" ({found} is {version[0] if version else 'of no known version'})"
    raise MissingToolError(
        f"{name} {OLDEST[name]} or later is needed on PATH{too_old}: run `conda install -c "
        f"conda-forge {name}`, or `make setup` in a checkout and use its .venv"
    )


def run(command: Sequence[str | Path], *, timeout_s: float, cwd: Path | None = None) -> str:
    """What a program prints. If it fails, the error has the end of that."""
    name = Path(command[0]).name
    try:
        done = subprocess.run(
            command,
            cwd=cwd,
            timeout=timeout_s,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
    except FileNotFoundError as error:
        remedy = f"on Debian or Ubuntu, apt install {_DEBIAN_PACKAGES.get(name, name)}"
        raise MissingToolError(f"{name} is needed, and is not on PATH: {remedy}") from error
    except subprocess.TimeoutExpired as error:
        raise QiattnError(f"{name} did not finish in {timeout_s:.0f} s") from error
    if done.returncode:
        raise QiattnError("\n".join([f"{name} failed:", *done.stdout.splitlines()[-_ERROR_LINES:]]))
    return done.stdout


def _numbers(version: str) -> list[int]:
    return [int(part) for part in version.split(".")]
