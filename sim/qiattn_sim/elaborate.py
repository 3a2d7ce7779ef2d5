"""Generating a design's Verilog, and finding the source files that it is made from.

This is done in a new Python process. The modules that it imports are then just those that the
gateware needs, and they are as on disk: the caller's may be older, or patched.
"""

import json
import pickle
import sys
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

from qiattn.progress import notice
from qiattn_hw import tools
from qiattn_sim.cache import BUILD_TIMEOUT_S, Built

_DESIGN, _VERILOG, _SOURCES = "design.pickle", "design.v", "sources.json"


class Design(NamedTuple):
    """Gateware to simulate. It is named by its module, because Amaranth is slow to import.

    Attributes:
        name, title: for files, and for people.
        module: has ``TOP``, and ``generate``, which takes ``arguments``.
        compile_s: about how long Verilator takes.
    """

    name: str
    title: str
    module: str
    arguments: tuple[object, ...]
    compile_s: int


def elaborate(design: Design, folder: Path) -> Built:
    """Write the Verilog into ``folder``."""
    (folder / _DESIGN).write_bytes(pickle.dumps(design))
    search_path = [str(Path(entry).absolute()) for entry in sys.path]
    program = f"import sys; sys.path[:] = {search_path!r}; from {__name__} import _main; _main()"
    with notice(f"Generating the {design.title}'s Verilog"):
        tools.run([sys.executable, "-c", program], cwd=folder, timeout_s=BUILD_TIMEOUT_S)
    sources = json.loads((folder / _SOURCES).read_bytes())
    return Built(folder / _VERILOG, [Path(source) for source in sources])


def _main() -> None:
    design = pickle.loads(Path(_DESIGN).read_bytes())
    Path(_VERILOG).write_text(import_module(design.module).generate(*design.arguments))
    ours = [module for name, module in sys.modules.items() if name.startswith("qiattn")]
    Path(_SOURCES).write_text(json.dumps([module.__file__ for module in ours if module.__file__]))
