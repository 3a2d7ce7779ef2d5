"""The notebooks run from top to bottom once the backend's name is changed."""

from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOKS = Path(__file__).parents[1] / "sw/notebooks"


@pytest.mark.parametrize(
    ("name", "pictures", "printed"),
    [
        ("1_first_light", 0, "differing=0"),
        ("2_settings", 3, "softmax gives the marked token 0.3"),
        ("3_speed", 1, "logits a cycle"),
        ("4_search", 1, "of a dense read"),
    ],
)
def test_it_runs_on_the_simulated_core(name, pictures, printed):
    notebook = nbformat.read(NOTEBOOKS / f"{name}.ipynb", as_version=4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.outputs for cell in cells), "clear the outputs before committing"
    cells[0].source = cells[0].source.replace('"pynq"', '"rtl"')
    NotebookClient(notebook, timeout=300).execute()
    outputs = [output for cell in cells for output in cell.outputs]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == pictures
    assert printed in "".join(output.get("text", "") for output in outputs)
