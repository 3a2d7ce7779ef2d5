"""A study's findings, in the one form that the terminal and the report both show."""

import json
from importlib import import_module
from typing import NamedTuple

import pandas as pd
from matplotlib.figure import Figure

from qiattn.files import write_picture
from qiattn.runs.store import Run

#: For each kind of study, the module whose ``sections(run)`` presents it.
PRESENTERS = {
    "sweep": "qiattn.testbed.sweep.present",
    "qvit": "qiattn.qvit.present",
    "norms": "qiattn.norms.present",
}


class Section(NamedTuple):
    """A finding. All of its text is plain, and may hold a user's words: escape it in a page."""

    title: str
    text: str
    table: pd.DataFrame | None
    figure: Figure | None

    def __str__(self) -> str:
        rows = [] if self.table is None else [self.table.to_string(index=False)]
        return "\n".join([self.title, self.text, *rows])


def sections_of(run: Run) -> list[Section]:
    """What a study found."""
    return list(import_module(PRESENTERS[run.kind]).sections(run))


def conclude(run: Run, as_json: bool) -> str:
    """Save a study's plots in its folder, and give what its command prints."""
    found = sections_of(run)
    for number, figure in enumerate((each.figure for each in found if each.figure), 1):
        write_picture(run.folder / f"figure-{number}.png", figure)
    if not as_json:
        return "\n\n".join([*map(str, found), f"Saved, with plots, in {run.folder}"])
    described = [
        {"title": title, "text": text, "table": None if table is None else table.to_dict("records")}
        for title, text, table, _ in found
    ]
    samples = json.loads(run.samples().to_json(orient="records", double_precision=15))
    return json.dumps({"run": str(run.folder), "sections": described, "samples": samples})
