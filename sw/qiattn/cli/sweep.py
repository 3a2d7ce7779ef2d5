"""``qiattn sweep``: a grid of settings and sizes, resumably."""

import hashlib
import json
from pathlib import Path
from typing import Any

import attrs
import click

from qiattn.cli.options import (
    FOLDER,
    backend_option,
    json_option,
    placement_options,
    refuse_search_on,
    search_options,
)
from qiattn.errors import InputError
from qiattn.placement import DEFAULT_PLACEMENT, Placement
from qiattn.progress import say
from qiattn.search import Search
from qiattn.texts import STORY

_MAX_WORKERS, _MAX_TIMEOUT_S = 256, 1_000_000


@click.command()
@click.argument("name", metavar="STUDY")
@click.argument("model", required=False)
@click.option(
    "--text", type=Path, help="For perplexity and prompts.  [default: a story of 250 words]"
)
@backend_option
@placement_options
@search_options
@click.option("--set", "changes", multiple=True, metavar="AXIS=A,B", help="In place of an axis.")
@click.option(
    "--workers",
    type=click.IntRange(1, _MAX_WORKERS),
    help="Points at once.  [default: 1, or on Dask all workers, but one a host if timed]",
)
@click.option("--dask", metavar="ADDRESS", help="A Dask scheduler, in place of local processes.")
@click.option(
    "--timeout", type=click.IntRange(1, _MAX_TIMEOUT_S), default=1800, help="Seconds for a point."
)
@click.option(
    "-o",
    "--output",
    type=FOLDER,
    help="A folder for the run, or one to resume.  [default: a new one in runs/]",
)
@json_option
def sweep(
    name: str,
    model: str | None,
    text: Path | None,
    backend: str,
    placement: Placement,
    search: Search | None,
    changes: tuple[str, ...],
    workers: int | None,
    dask: str | None,
    timeout: int,
    output: Path | None,
    as_json: bool,
) -> None:
    """Measure MODEL at each point of a grid.

    STUDY is ablation, overshoot, threshold, negative, needle, level, or a TOML file. MODEL is
    distilgpt2 by default, or SmolLM2-135M for needle and level. --search is short for
    --set search=true, and --level 4 for --set level=4.
    """
    from qiattn.runs.sections import conclude
    from qiattn.runs.store import holds_samples, new_folder
    from qiattn.testbed.sweep.folder import stored_points
    from qiattn.testbed.sweep.job import Job
    from qiattn.testbed.sweep.presets import default_model, load_study
    from qiattn.testbed.sweep.runner import run_sweep
    from qiattn.testbed.sweep.workers import dask_workers, local_workers

    study = load_study(name, has_text=text is not None).changed([*_shorthand(search), *changes])
    if any(point.get("search") for point in study.points()):
        refuse_search_on(backend)
    if model and not study.needs_model:
        raise InputError(f"{study.name} uses no model: leave out {model}")
    if placement != DEFAULT_PLACEMENT and not study.needs_model:
        raise InputError(f"{study.name} uses no model: leave out --device and --dtype")
    if text and not {"quality", "latency"} & set(study.measure):
        raise InputError(f"{study.name} reads no text: leave out --text")
    model = (model or default_model(study)) if study.needs_model else None
    corpus, described = _corpus(text) if text or "quality" in study.measure else (STORY, None)
    settings = {"study": study.name, "measure": study.measure, "grids": study.grids}
    settings |= {"model": model or "", "backend": backend.partition("://")[0]}
    settings |= attrs.asdict(placement)
    # Times from two places do not belong in one table; the other results are the same anywhere.
    where = ("a Dask cluster" if dask else "this machine") if study.timed else "the host"
    if model and Path(model).is_dir():
        model = str(Path(model).resolve())  # a cluster's workers have their own working folder
    job = Job(
        measure=study.measure,
        model=model,
        placement=placement,
        backend=backend,
        text=corpus,
        timeout_s=timeout,
    )
    folder = output or new_folder("sweep")
    opened = dask_workers(dask, workers, study.timed) if dask else local_workers(workers or 1)
    try:
        run = run_sweep(study, job, settings | {"text": described, "where": where}, folder, opened)
    except BaseException as error:
        if not isinstance(error, InputError) and holds_samples(folder):
            say(f"Finished points are kept: run this again with -o {folder}", err=True)
        raise
    if as_json:
        table = stored_points(run, study)
        points = table.astype(object).where(table.notna(), None).to_dict("records")
        found = {"run": str(folder), "study": study.name, "basis": run.basis}
        say(json.dumps(found | attrs.asdict(placement) | {"points": points}))
    else:
        say(conclude(run, as_json))


def _shorthand(search: Search | None) -> list[str]:
    """The axes that ``--search`` and ``--level`` set. The first leaves a study its own levels."""
    if search is None:
        return []
    source = click.get_current_context().get_parameter_source("level")
    has_level = source != click.core.ParameterSource.DEFAULT
    return ["search=true", *([f"level={search.level}"] if has_level else [])]


def _corpus(path: Path | None) -> tuple[str, dict[str, Any]]:
    """The text, and enough about it to refuse resuming with another."""
    if path:
        from qiattn.quality.windows import read_corpus

        text, name = read_corpus(path), path.name
    else:
        text, name = STORY, f"the demo's story of {len(STORY.split())} words"
    digest = hashlib.sha256(text.encode()).hexdigest()
    return text, {"name": name, "bundled": not path, "sha256": digest}
