"""Compiling the firmware and its simulated board into a shared library."""

import os
import platform
import re
from functools import partial
from pathlib import Path

from qiattn.rtos.headers import headers, write_headers
from qiattn_hw import tools
from qiattn_sim.build import GLUE_HEADER
from qiattn_sim.cache import Built, cached

# A wheel carries a copy of the checkout's C.
_PACKAGED = Path(__file__).with_name("sources")
ROOT = _PACKAGED if _PACKAGED.is_dir() else Path(__file__).parents[3]
_INCLUDES = [ROOT / folder for folder in ("rtos/include", "rtos/tasks", "rtos/host", "hw/hls")]
_FIRMWARE = [*sorted(ROOT.glob("rtos/tasks/*.c")), ROOT / "hw/hls/qiattn_kernel.c"]
_HOST = sorted(ROOT.glob("rtos/host/*.c"))
_FLAGS = ["-std=gnu11", "-O2", "-fPIC", "-fvisibility=hidden"]
#: For tests. A user's newer compiler may have new warnings, so they are not on by default.
STRICT = ["-g", "-Wall", "-Wextra", "-Wconversion", "-Werror"]
STRICT += ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
_TIMEOUT_S = 300


def library() -> Path:
    """The library, compiled now if need be. ``QIATTN_SANITISE=1`` chooses the strict build."""
    flags = [*_FLAGS, *(STRICT if os.environ.get("QIATTN_SANITISE") == "1" else [])]
    recipe = (flags, _FIRMWARE, _HOST, headers(), platform.platform())
    return cached("rtos.so", recipe, partial(_compile, flags))


def _compile(flags: list[str], folder: Path) -> Built:
    write_headers(folder)
    folders = [folder, GLUE_HEADER.parent, *_INCLUDES]
    compiler = [os.environ.get("CC", "cc"), *flags, *(f"-I{path}" for path in folders)]
    run = partial(tools.run, cwd=folder, timeout_s=_TIMEOUT_S)
    # Only the firmware is charged for its basic blocks.
    run([*compiler, "-MMD", "-fsanitize-coverage=trace-pc", "-c", *_FIRMWARE])
    run([*compiler, "-MMD", "-c", *_HOST])
    run([*compiler, "-shared", "-o", "rtos.so", *sorted(folder.glob("*.o"))])
    sources = {folder / path for rule in folder.glob("*.d") for path in _prerequisites(rule)}
    return Built(folder / "rtos.so", [*sources, Path(__file__)])


def _prerequisites(rule: Path) -> list[str]:
    """The files that the compiler read, from the rule for Make that ``-MMD`` has it write."""
    _target, *paths = re.findall(r"(?:\\ |\S)+", rule.read_text().replace("\\\n", " "))
    # In a rule, a space or a # has a backslash before it, and a $ is doubled.
    return [re.sub(r"\\(?=[ #])|\$(?=\$)", "", path) for path in paths]
