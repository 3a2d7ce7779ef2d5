"""Compiling the engine, or the core with some geometry, into a shared library."""

import os
import platform
import shutil
from functools import partial
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

import qiattn
import qiattn_hw
from qiattn.geometry import Geometry
from qiattn.progress import notice
from qiattn_hw import tools
from qiattn_sim.cache import BUILD_TIMEOUT_S, Built, cached, file_digest
from qiattn_sim.elaborate import Design, elaborate

_GLUE = Path(__file__).with_name("glue.cpp")
GLUE_HEADER = _GLUE.with_suffix(".h")
# Verilator works on copies of these, so it can read nothing else of ours but the Verilog.
_BESIDE_THE_VERILOG = (_GLUE, GLUE_HEADER, _GLUE.with_name("ddr.h"))

ENGINE = Design("engine", "engine", "qiattn_hw.engine.verilog", (), compile_s=60)


def core(geometry: Geometry) -> Design:
    """The core with this geometry."""
    name, title = f"core-{geometry.lanes}x{geometry.max_row}", f"{geometry.lanes}-lane core"
    name += "-softmax" * geometry.softmax_only
    return Design(name, title, "qiattn_hw.verilog", (geometry,), compile_s=20)


def verilog(design: Design) -> Path:
    """A design's Verilog, generated now if need be."""
    # Sources are recorded by their paths, so each installation needs a record of its own.
    installation = (qiattn.__file__, qiattn_hw.__file__, version("amaranth"))
    return cached(f"{design.name}.v", (design, installation), partial(elaborate, design))


def library(design: Design, source: Path | None = None) -> Path:
    """The library for a design's Verilog, or for ``source`` in its place, compiled if need be.

    The Verilog and the library are cached apart, so an edit that leaves the Verilog as it was
    costs no compiling.
    """
    source = source or verilog(design)
    inputs = [file_digest(path) for path in (source, *_BESIDE_THE_VERILOG, Path(__file__))]
    build = partial(_compile, design, source)
    return cached(f"{design.name}.so", (inputs, platform.platform()), build)


def make_variables() -> str:
    """Makes Verilator use the system's compiler: conda-forge's own needs an activated shell."""
    compiler = os.environ.get("CXX", "c++")
    for program in (compiler, "make"):  # Verilator would not say which is missing
        tools.run([program, "--version"], timeout_s=60)
    return f"CXX={compiler} LINK={compiler} AR=ar RANLIB=ranlib"


def _compile(design: Design, verilog: Path, folder: Path) -> Built:
    verilator, top = tools.find("verilator"), import_module(design.module).TOP
    with notice(f"Compiling the {design.title} with Verilator, once: about {design.compile_s} s"):
        shutil.copy(verilog, folder / "core.v")
        for source in _BESIDE_THE_VERILOG:
            shutil.copy(source, folder)
        command: list[str | Path] = [verilator.path, "--cc", "--exe", "--build", "-j", "0"]
        command += ["-O3", "--x-assign", "fast", "--x-initial", "fast", "--no-timing"]
        command += ["-Wno-fatal", "--top-module", top, "--prefix", "Vtop", "-o", "core.so"]
        command += ["-CFLAGS", f"-fPIC -fvisibility=hidden -D{top}", "-LDFLAGS", "-shared"]
        command += ["-MAKEFLAGS", f"{make_variables()} OPT_FAST=-O2", "core.v", _GLUE.name]
        tools.run(command, cwd=folder, timeout_s=BUILD_TIMEOUT_S)
    return Built(folder / "obj_dir/core.so")
