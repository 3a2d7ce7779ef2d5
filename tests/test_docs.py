import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@each_page
def test_tables_are_fresh(page):
    refreshed = runpy.run_path(ROOT / "scripts/doc_tables.py")["refreshed"]
    text = page.read_text(encoding="utf-8")
    assert refreshed(text) == text, "run scripts/doc_tables.py"


@each_page
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
