"""Studies as users write them, and the haystack task."""

import subprocess
import sys

import pytest

from qiattn import InputError
from qiattn.testbed.sweep.haystack import make_task, retrieve
from qiattn.testbed.sweep.presets import load_study

CLEAN = 'measure = ["quality"]\norder = "fixed"\nweight = [0.5, 1.0]\nscored_tokens = [64, 128]\n'


@pytest.fixture
def study_of(tmp_path):
    def written(text):
        (tmp_path / "mine.toml").write_bytes(text.encode())
        return load_study(str(tmp_path / "mine.toml"))

    return written


def test_a_windows_editors_file_is_the_same_study(study_of):
    saved = '\ufeffMeasure = "Quality"\r\n\r\n[Grid]\r\nOrder = "Fixed"\r\nWeight = [0.5, 1]\r\n'
    assert study_of(saved + "Scored-Tokens = [64, 128]") == study_of(CLEAN)
    assert len(study_of(CLEAN).points()) == 4


def test_grids_add_to_the_shared_axes_and_no_point_repeats(study_of):
    study = study_of(CLEAN + "[[grid]]\niterations = [1, 2]\n[[grid]]\niterations = [2, 3]")
    assert (len(study.points()), study.varied()) == (12, ["iterations", "weight", "scored_tokens"])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("weight = 1", "measure must list"),
        (CLEAN + "batch = 2", "batch is not one of"),
        (CLEAN + "context = []", "no values"),
        (CLEAN + "context = 1", "context must be from 2"),
        (CLEAN + "iterations = 1.5", "a whole number"),
        (CLEAN + "threshold = nan", "threshold must be"),
        (CLEAN + "grid = 3", "must be a table"),
        (CLEAN + "Weight = 1", "given twice"),
        (CLEAN + "context = [", "mine.toml"),
        (CLEAN + f"seed = {list(range(2501))}", "10,004 points, and the limit is 10,000"),
    ],
)
def test_a_bad_study_names_its_fault(study_of, text, cause):
    with pytest.raises(InputError, match=cause):
        study_of(text)


@pytest.mark.parametrize(("difficulty", "codes"), [("easy", 1), ("medium", 5), ("hard", 7)])
def test_a_task_fills_its_context_and_has_one_answer(difficulty, codes):
    for number in range(20):
        task = make_task(number, difficulty, 1000, len)
        text = task.prompt(task.passages)
        assert 940 < len(text + task.answer) <= 1000
        assert sum("code" in passage for passage in task.passages) == codes
        assert text.count(task.answer) == 1
        assert task.needle == f"{task.question.partition('Answer: ')[2]}{task.answer}."
        assert task.needle in retrieve(task.passages, task.question)


def test_presenting_needs_no_torch():
    code = "import sys, qiattn.testbed.sweep.present; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], timeout=60).returncode == 0
