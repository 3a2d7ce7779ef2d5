"""Generating the core's Verilog, and finding the source files that it is made from.

This is done in a new Python process. The modules that it imports are then just those that the
gateware needs, and they are as on disk: the caller's may be older, or patched.
"""

import json
import pickle
import sys
from pathlib import Path

from qiattn.geometry import Geometry
from qiattn.progress import notice
from qiattn_hw import tools
from qiattn_sim.cache import BUILD_TIMEOUT_S, Built

_GEOMETRY, _VERILOG, _SOURCES = "geometry.pickle", "core.v", "sources.json"


def elaborate(geometry: Geometry, folder: Path) -> Built:
    """Write the Verilog into ``folder``."""
    (folder / _GEOMETRY).write_bytes(pickle.dumps(geometry))
    search_path = [str(Path(entry).absolute()) for entry in sys.path]
    program = f"import sys; sys.path[:] = {search_path!r}; from {__name__} import _main; _main()"
    with notice(f"Generating the {geometry.lanes}-lane core's Verilog"):
        tools.run([sys.executable, "-c", program], cwd=folder, timeout_s=BUILD_TIMEOUT_S)
    sources = json.loads((folder / _SOURCES).read_bytes())
    return Built(folder / _VERILOG, [Path(source) for source in sources])


def _main() -> None:
    from qiattn_hw.verilog import generate  # Amaranth is slow to import, so only this process does

    Path(_VERILOG).write_text(generate(pickle.loads(Path(_GEOMETRY).read_bytes())))
    ours = [module for name, module in sys.modules.items() if name.startswith("qiattn")]
    Path(_SOURCES).write_text(json.dumps([module.__file__ for module in ours if module.__file__]))
