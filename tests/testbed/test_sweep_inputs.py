"""Studies as users write them, and the haystack task."""

import subprocess
import sys

import pytest

from qiattn import InputError
from qiattn.testbed.sweep.haystack import make_tasks, retrieve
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
        (CLEAN + "level = -1", "level must be"),
        (CLEAN + "scored_tail = 128", "scored_tail must be from 0 to 127"),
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
        (task,) = make_tasks(number, difficulty, 1000, len)
        text = task.prompt(task.passages)
        assert 940 < len(text + task.answer) <= 1000
        assert sum("code" in passage for passage in task.passages) == codes
        assert text.count(task.answer) == 1
        assert task.needle == f"{task.question.partition('Answer: ')[2]}{task.answer}."
        assert task.needle in retrieve(task.passages, task.question)


@pytest.mark.parametrize("difficulty", ["easy", "hard"])
def test_each_question_on_a_haystack_has_its_own_needle(difficulty):
    tasks = make_tasks(0, difficulty, 1000, len, questions=9)
    assert len({task.question for task in tasks}) == len({task.answer for task in tasks}) == 9
    for task in tasks:
        assert task.passages == tasks[0].passages
        assert task.passages.count(task.needle) == 1
        assert len(task.prompt(task.passages) + task.answer) <= 1000


def test_a_level_implies_the_search_and_means_nothing_without_it(study_of):
    def searches(axes):
        points = study_of(f'measure = "latency"\nlevel = [1, 4]\n{axes}').points()
        return [point["search"] and point["level"] for point in points]

    assert searches("") == [1, 4]
    assert searches("search = [false, true]") == [False, 1, 4]


def test_presenting_needs_no_torch():
    code = "import sys, qiattn.testbed.sweep.present; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], timeout=60).returncode == 0
