"""The manual holds: its examples run, its commands parse, and its names and links exist."""

import pkgutil
import re
import runpy
import shlex
import sys
import textwrap

import click
import pytest

from qiattn.cli import main
from running import BOARD_PYTHON, ROOT, invoke, output_of, serving

PAGES = {
    str(page.relative_to(ROOT)): page.read_text(encoding="utf-8")
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}
each_page = pytest.mark.parametrize("page", PAGES)


def blocks(page, language):
    found = re.findall(rf"^ *```{language}\n(.*?)^ *```", PAGES[page], re.DOTALL | re.MULTILINE)
    return [textwrap.dedent(block) for block in found]


@each_page
def test_tables_are_fresh(page):
    refreshed = runpy.run_path(ROOT / "scripts/doc_tables.py")["refreshed"]
    assert refreshed(PAGES[page]) == PAGES[page], "run scripts/doc_tables.py"


@each_page
def test_links_lead_somewhere(page):
    for name, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", PAGES[page]):
        target = (ROOT / page).parent / name if name else ROOT / page
        assert target.exists()
        if heading:
            headings = re.findall(r"^#+ (.+)", target.read_text("utf-8").lower(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


@each_page
def test_the_names_and_files_that_it_mentions_exist(page):
    for name in re.findall(r"`(qiattn(?:_hw|_sim)?(?:\.\w+)+)[`(]", PAGES[page]):
        if not name.endswith((".bit", ".hwh", ".json", ".log")):
            pkgutil.resolve_name(name)
    folders = "sw|hw|sim|rtos|tests|benchmarks|scripts"
    for path in re.findall(rf"`(?:python |pytest )?((?:{folders})/[\w/.-]*)", PAGES[page]):
        assert (ROOT / path).exists()


@each_page
def test_its_commands_and_their_options_exist(page):
    text = "\n".join(blocks(page, "sh") + re.findall(r"`(qiattn [^`]+)`", PAGES[page]))
    for line in re.findall(
        r"^ *(?:\.venv/bin/)?qiattn (.+)", text.replace("\\\n", ""), re.MULTILINE
    ):
        command, words = main, shlex.split(line, comments=True)
        while isinstance(command, click.Group) and words and not words[0].startswith("-"):
            command = command.commands[words.pop(0)]
        known = {"--help", *(name for parameter in command.params for name in parameter.opts)}
        assert {word for word in words if word.startswith("-")} <= known, line


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")])
def test_its_examples_run(page, tmp_path, monkeypatch, tiny_language_model):
    """Those of a page make one program. Some follow a command, which is run first."""
    monkeypatch.chdir(tmp_path)
    program, script = "\n".join(blocks(page, "python")), tmp_path / "example.py"
    script.write_text(program)
    if page == "docs/board.md":
        write = "import pathlib, qiattn_sim.board.device as d; d.write_overlay(pathlib.Path())"
        output_of(BOARD_PYTHON, "-c", write, cwd=tmp_path)
        output_of(BOARD_PYTHON, "-m", "qiattn_sim.board", "example", cwd=tmp_path)
    elif page == "docs/service.md":
        with serving(sys.executable, "-m", "qiattn", "serve", "--backend=rtl") as address:
            script.write_text(program.replace("tcp://127.0.0.1:7020", address))
            runpy.run_path(script)
    else:
        if page == "docs/sweeps.md":
            quickly = ["--set=requests=2", "--set=scored_tokens=256"]
            invoke("sweep", "ablation", tiny_language_model, *quickly, "-o", "runs/ablation")
        runpy.run_path(script)
