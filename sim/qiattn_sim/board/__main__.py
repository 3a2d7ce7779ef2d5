"""Usage: python -m qiattn_sim.board MODULE [ARGUMENT...]. Runs a module on a simulated board."""

import os
import runpy
import sys
import tempfile
from pathlib import Path

from qiattn_sim.board.device import SimulatedBoard, write_overlay

if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
    sys.exit(__doc__)
del sys.argv[0]
with tempfile.TemporaryDirectory() as folder:
    os.environ["QIATTN_OVERLAY"] = str(write_overlay(Path(folder)))
    SimulatedBoard().plug_in()
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
