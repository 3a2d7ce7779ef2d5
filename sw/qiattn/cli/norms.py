"""``qiattn norms``: the runtime analysis."""

from pathlib import Path

import click

from qiattn.cli.options import json_option, run_folder_option
from qiattn.cli.recording import recording
from qiattn.progress import LOADING, notice, progress, say
from qiattn.texts import STORY_FILE


@click.command()
@click.argument("models", nargs=-1, required=True)
@click.option(
    "--text",
    "paths",
    type=click.Path(exists=True, path_type=Path),
    multiple=True,
    help="An MMLU CSV file, a folder of them, or any text. Repeatable.  [default: a short story]",
)
@run_folder_option
@json_option
def norms(
    models: tuple[str, ...], paths: tuple[Path, ...], output: Path | None, as_json: bool
) -> None:
    """Measure the norms that would set a quantum transformer's runtime, in each of MODELS."""
    with notice(LOADING):
        from qiattn.norms.architectures import architecture_of
        from qiattn.norms.checkpoint import Checkpoint
        from qiattn.norms.measure import measure
        from qiattn.norms.prompts import read_texts
        from qiattn.runs.sections import conclude
        from qiattn.runs.store import Run, unused_folder

    folder = unused_folder(output, "norms")
    paths = paths or (STORY_FILE,)
    texts, checkpoints = read_texts(paths), [Checkpoint(name) for name in dict.fromkeys(models)]
    for checkpoint in checkpoints:
        architecture_of(checkpoint)
    settings = {"models": [each.name for each in checkpoints], "texts": [p.name for p in paths]}
    with recording(Run.create(folder, "norms", "measured", settings)) as run:
        for checkpoint in checkpoints:
            run.add(progress(measure(checkpoint, texts), desc=checkpoint.name, unit=" matrices"))
    say(conclude(run, as_json))
