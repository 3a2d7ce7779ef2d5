"""Compiling the core into a shared library, once for each geometry."""

import os
import platform
import shutil
from functools import partial
from importlib.metadata import version
from pathlib import Path

import qiattn
import qiattn_hw
from qiattn.geometry import Geometry
from qiattn.progress import notice
from qiattn_hw import tools
from qiattn_sim.cache import BUILD_TIMEOUT_S, Built, cached, file_digest
from qiattn_sim.elaborate import elaborate

_GLUE = Path(__file__).with_name("glue.cpp")
GLUE_HEADER = _GLUE.with_suffix(".h")
#: The Verilator warnings that generated Verilog is excused from, and why.
WAIVERS = Path(qiattn_hw.__file__).with_name("waivers.vlt")
# Verilator works on copies of these, so it can read nothing else of ours but the Verilog.
_BESIDE_THE_VERILOG = (_GLUE, GLUE_HEADER, WAIVERS)


def library(geometry: Geometry) -> Path:
    """The library for a geometry, compiled now if need be.

    The Verilog and the library are cached apart, so an edit that leaves the Verilog as it was
    costs no compiling.
    """
    name = f"core-{geometry.lanes}x{geometry.max_row}"
    # Sources are recorded by their paths, so each installation needs a record of its own.
    installation = (qiattn.__file__, qiattn_hw.__file__, version("amaranth"))
    verilog = cached(f"{name}.v", (geometry, installation), partial(elaborate, geometry))
    inputs = [file_digest(path) for path in (verilog, *_BESIDE_THE_VERILOG, Path(__file__))]
    return cached(f"{name}.so", (inputs, platform.platform()), partial(_compile, geometry, verilog))


def make_variables() -> str:
    """Makes Verilator use the system's compiler: conda-forge's own needs an activated shell."""
    compiler = os.environ.get("CXX", "c++")
    for program in (compiler, "make"):  # Verilator would not say which is missing
        tools.run([program, "--version"], timeout_s=60)
    return f"CXX={compiler} LINK={compiler} AR=ar RANLIB=ranlib"


def _compile(geometry: Geometry, verilog: Path, folder: Path) -> Built:
    from qiattn_hw.verilog import TOP  # Amaranth is slow to import, and seldom needed

    verilator = tools.find("verilator")
    with notice(f"Compiling the {geometry.lanes}-lane core with Verilator, once: about 20 s"):
        shutil.copy(verilog, folder / "core.v")
        for source in _BESIDE_THE_VERILOG:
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
        tools.run(command, cwd=folder, timeout_s=BUILD_TIMEOUT_S)
    return Built(folder / "obj_dir/core.so")
