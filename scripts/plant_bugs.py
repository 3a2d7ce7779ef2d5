"""Plants bugs in copies of the engine's datapath, and fails unless the tests catch each one.

Every bug costs a compilation, of about a minute, so ``make test`` does not run this.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
_TESTS_FAILED = 1

#: What goes wrong: the file, its right text, and the wrong text.
BUGS = {
    "the newest token is left out": ("scanner.py", "lane <= newest.lane", "lane < newest.lane"),
    "the last query head fetches nothing": (
        "scanner.py",
        "number <= last_query.slice",
        "number < last_query.slice",
    ),
    "a score at the threshold misses it": ("slice/lanes.py", "score >= bound", "score > bound"),
    "saturation goes unreported": ("slice/lanes.py", "eq(top >= (1", "eq(top > (1"),
    "a wild page is trusted": ("slice/screen.py", "wild.eq(index >= len(f.DOUBTS))", "wild.eq(0)"),
    "a large rise of the top wraps": ("slice/log_sum.py", "rise[6:].any()", "0"),
    "level 0 reads the codes too": ("memory/planner.py", "Mux(step.dense, bare, coded)", "coded"),
}


def failure_under(file: str, right: str, wrong: str) -> str | None:
    """The first test that fails with this change."""
    with tempfile.TemporaryDirectory() as folder:
        source = shutil.copytree(ROOT / "hw/qiattn_hw", Path(folder, "qiattn_hw")) / "engine" / file
        text = source.read_text()
        if text.count(right) != 1:
            sys.exit(f"{file} does not have {right!r} just once")
        source.write_text(text.replace(right, wrong))
        done = subprocess.run(
            [sys.executable, "-m", "pytest", "-xq", "--tb=no", ROOT / "tests/hw/test_engine.py"],
            env=os.environ | {"PYTHONPATH": folder, "QIATTN_CACHE": f"{folder}/cache"},
            capture_output=True,
            text=True,
            timeout=1800,
        )
    failed = [line for line in done.stdout.splitlines() if line.startswith("FAILED")]
    return failed[0].partition("::")[2] if done.returncode == _TESTS_FAILED and failed else None


if __name__ == "__main__":
    missed = 0
    for title, bug in BUGS.items():
        failure = failure_under(*bug)
        print(f"{title}: {failure or 'NOT CAUGHT'}", flush=True)
        missed += failure is None
    sys.exit(bool(missed))
