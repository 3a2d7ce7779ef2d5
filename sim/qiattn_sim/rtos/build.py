"""Compiling the firmware and its simulated board into a shared library."""

import hashlib
import os
import platform
from pathlib import Path

from qiattn.rtos.headers import headers, write_headers
from qiattn_hw import tools
from qiattn_sim.build import GLUE_HEADER, cached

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
    included = sorted(path for folder in _INCLUDES for path in folder.rglob("*.h"))
    digest = hashlib.sha256(repr((flags, headers(), platform.platform())).encode())
    for source in [*_FIRMWARE, *_HOST, *included, GLUE_HEADER, Path(__file__)]:
        digest.update(source.read_bytes())
    return cached(f"rtos-{digest.hexdigest()[:16]}.so", lambda folder: _compile(flags, folder))


def _compile(flags: list[str], folder: Path) -> Path:
    write_headers(folder)
    folders = [folder, GLUE_HEADER.parent, *_INCLUDES]
    compiler = [os.environ.get("CC", "cc"), *flags, *(f"-I{path}" for path in folders)]
    # Only the firmware is charged for its basic blocks.
    command: list[str | Path] = [*compiler, "-fsanitize-coverage=trace-pc", "-c", *_FIRMWARE]
    tools.run(command, cwd=folder, timeout_s=_TIMEOUT_S)
    command = [*compiler, "-shared", "-o", "rtos.so", *_HOST, *folder.glob("*.o")]
    tools.run(command, cwd=folder, timeout_s=_TIMEOUT_S)
    return folder / "rtos.so"
