"""The proofs hold, and each kind refutes a bug planted in a copy of the gateware."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import qiattn_hw
from qiattn_hw.formal.plan import PROOFS

MASTERS = "engine/memory/masters.py"

# proof, file, right text, wrong text, the claim that must fall
BUGS = [
    ("row-credits", "datapath.py", "eq(self.row_end.valid)", "eq(self.probs.valid)", "twice"),
    ("claims", "datapath.py", "places=rows_in_flight", "places=rows_in_flight + 1", "fit: claim"),
    ("logits-writes", "flow/row_buffer.py", "valid, self._address_bits)", "valid, 1)", "loses no"),
    (
        "logits-reads",
        "flow/row_buffer.py",
        "store(arrived, **",
        "store(arrived + 1, **",
        "unwritten",
    ),
    ("replies", "bus/egress.py", "with m.If(advance):", "with m.If(1):", "VALID stays high"),
    ("replies", "bus/egress.py", "read=advance", "read=1", "payload is stable"),
    ("replies", "core.py", "(discard)(egress)", "(abort)(egress)", "VALID stays high"),
    ("queue", "bus/egress.py", "level[-2:] == 0", "level < 28", "does not overflow"),
    ("tiles", "bus/egress.py", "& owed.any() & self.room", "& self.room", "that is owed"),
    ("control", "bus/control.py", "& ~bus.b.ready", "& 0", "B: VALID stays high"),
    ("share", "flow/pacer.py", "eq(waiting & ~elapsed.any())", "eq(waiting)", "waiting row"),
    ("intake", "bus/intake.py", "packets.valid & self.beat_room", "packets.valid", "with room"),
    (
        "engine-window",
        MASTERS,
        "address >= self.window.stop",
        "address > self.window.stop",
        "window",
    ),
    ("engine-window", MASTERS, "block >= self.cache.size", "block > self.cache.size", "the cache"),
    ("engine-masters", "flow/stage.py", " | sink.valid & ~sink.ready", "", "VALID stays high"),
    ("engine-masters", MASTERS, "self.clear & ~sending", "self.clear", "W: VALID stays high"),
    ("engine-idle", MASTERS, "Cat(*busy, is_writing)", "Cat(*busy)", "no burst is open"),
    ("engine-tiles", "engine/replies.py", "self.memory_idle & (", "(", "tiles: "),
]


def formal(name, folder, *options, **environment):
    return subprocess.run(
        [sys.executable, "-m", "qiattn_hw.formal", name, "--folder", folder, *options],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=500,
    )


@pytest.mark.parametrize("name", [proof.name for proof in PROOFS])
def test_proof_holds(name, tmp_path):
    done = formal(name, tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(("name", "file", "right", "wrong", "claim"), BUGS)
def test_planted_bug_is_refuted(name, file, right, wrong, claim, tmp_path):
    source = shutil.copytree(Path(qiattn_hw.__file__).parent, tmp_path / "qiattn_hw") / file
    text = source.read_text()
    assert right in text
    source.write_text(text.replace(right, wrong))
    # The solver would go on looking for failures of the other claims, until its time ran out.
    done = formal(name, tmp_path / "formal", "--timeout=20", PYTHONPATH=str(tmp_path))
    refuted = [line for line in done.stdout.splitlines() if "REFUTED" in line]
    assert done.returncode == 1
    assert any(claim in line for line in refuted), done.stdout + done.stderr
