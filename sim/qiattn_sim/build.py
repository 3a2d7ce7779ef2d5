"""Compiling the core into a shared library, once for each geometry."""

import hashlib
import os
import platform
import shutil
import tempfile
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

import platformdirs
from filelock import FileLock, Timeout

import qiattn
import qiattn_hw
from qiattn.errors import QiattnError
from qiattn.files import replacing
from qiattn.geometry import Geometry
from qiattn.progress import notice
from qiattn_hw import tools

_GLUE = Path(__file__).with_name("glue.cpp")
GLUE_HEADER = _GLUE.with_suffix(".h")
#: The Verilator warnings that generated Verilog is excused from, and why.
WAIVERS = Path(qiattn_hw.__file__).with_name("waivers.vlt")
_BUILD_TIMEOUT_S = 900
# Folders of qiattn_hw that the Verilog is not made from.
_USERS_OF_CORE = ("formal", "bitstream")


def cache_folder() -> Path:
    """Where the libraries are kept: ``QIATTN_CACHE``, or the user's cache folder."""
    return Path(os.environ.get("QIATTN_CACHE") or platformdirs.user_cache_dir("qiattn")).absolute()


def library(geometry: Geometry) -> Path:
    """The library for a geometry, compiled now if these sources have not been before."""
    name = f"core-{geometry.lanes}x{geometry.max_row}-{_sources_digest()}.so"
    return cached(name, lambda folder: _compile(geometry, folder))


def cached(name: str, build: Callable[[Path], Path]) -> Path:
    """The cache's file of this name. If it is missing, ``build`` makes it in a scratch folder."""
    path = cache_folder() / name
    if path.exists():
        return path
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock"), timeout=_BUILD_TIMEOUT_S):
            if not path.exists():
                # Make cannot work in a folder whose name has a space, as a home folder's may.
                with tempfile.TemporaryDirectory() as folder, replacing(path) as draft:
                    shutil.copyfile(build(Path(folder)), draft)
    except Timeout as error:
        raise QiattnError(f"another process has been compiling {path} for too long") from error
    except OSError as error:
        raise QiattnError(f"cannot compile {name}: {error}. Set QIATTN_CACHE") from error
    return path


def make_variables() -> str:
    """Makes Verilator use the system's compiler: conda-forge's own needs an activated shell."""
    compiler = os.environ.get("CXX", "c++")
    for program in (compiler, "make"):  # Verilator would not say which is missing
        tools.run([program, "--version"], timeout_s=60)
    return f"CXX={compiler} LINK={compiler} AR=ar RANLIB=ranlib"


def _sources_digest() -> str:
    """Elaborating takes seconds, so the key is everything that the Verilog is made from."""
    software, gateware = (Path(package.__file__ or "").parent for package in (qiattn, qiattn_hw))
    sources = [*software.glob("*.py"), *software.glob("fixed/*.py"), WAIVERS]
    sources += [path for path in gateware.rglob("*.py") if path.parent.name not in _USERS_OF_CORE]
    digest = hashlib.sha256(f"{version('amaranth')} {platform.platform()}".encode())
    for source in [*sorted(sources), _GLUE, GLUE_HEADER, Path(__file__)]:
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


def _compile(geometry: Geometry, folder: Path) -> Path:
    from qiattn_hw.verilog import TOP, generate  # Amaranth is slow to import, and seldom needed

    verilator = tools.find("verilator")
    with notice(f"Compiling the {geometry.lanes}-lane core with Verilator, once: about 20 s"):
        (folder / "core.v").write_text(generate(geometry))
        for source in (_GLUE, GLUE_HEADER, WAIVERS):
            shutil.copy(source, folder)
        command: list[str | Path] = [verilator.path, "--cc", "--exe", "--build", "-j", "0"]
        command += ["-O3", "--x-assign", "fast", "--x-initial", "fast", "--no-timing"]
        command += ["-Wno-fatal", "--top-module", TOP, "-o", "core.so"]
        command += ["-CFLAGS", "-fPIC -fvisibility=hidden", "-LDFLAGS", "-shared"]
        command += [
            "-MAKEFLAGS",
            f"{make_variables()} OPT_FAST=-O2",
            WAIVERS.name,
            "core.v",
            _GLUE.name,
        ]
        tools.run(command, cwd=folder, timeout_s=_BUILD_TIMEOUT_S)
    return folder / "obj_dir/core.so"
