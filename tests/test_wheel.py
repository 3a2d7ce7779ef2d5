"""A wheel holds all that it needs: the C, the simulator's glue, the story and the report's page."""

import json
import sys

from running import ROOT, output_of


def test_it_works_outside_the_checkout(tmp_path, tiny_language_model):
    installed = tmp_path / "installed"
    output_of(sys.executable, "-m", "pip", "install", "--no-deps", "--target", installed, ROOT)

    def python(*arguments):
        return output_of(sys.executable, *arguments, cwd=tmp_path, PYTHONPATH=str(installed))

    where = python("-c", "import qiattn_sim.rtos.build as build; print(build.ROOT)")
    assert where.startswith(str(installed))
    generate = ["generate", tiny_language_model, "A prompt", "--max-new-tokens=2", "--json"]
    found = json.loads(python(installed / "bin/qiattn", *generate, "--backend=rtos"))
    assert found["counters"]["cycles"] > 0
    python("-m", "qiattn", "project", "tinyllama", "--requests=20")
    assert "Wrote report.html" in python("-m", "qiattn", "report", "runs")
