"""``qiattn qvit``: the quantum vision transformer."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs
import click

from qiattn.backends import opened_backend
from qiattn.cli.options import (
    Number,
    backend_option,
    json_option,
    run_folder_option,
    setting_options,
)
from qiattn.cli.recording import recording
from qiattn.config import Config
from qiattn.errors import InputError
from qiattn.plan import Plan
from qiattn.progress import LOADING, notice, progress, say

if TYPE_CHECKING:
    from qiattn.qvit.jets import Jets

_EXISTING = click.Path(exists=True, dir_okay=False, path_type=Path)
_NOTHING_MARKED = (
    "Nothing was marked and amplified, so QI-Attn was softmax. Try --oracle relative, or a lower "
    "--threshold"
)
_data = click.argument("data", type=_EXISTING, nargs=-1, required=True)
_labels = click.option(
    "--labels", type=_EXISTING, help="For a .npy of constituents: a .npy of 0 and 1."
)


@click.group()
def qvit() -> None:
    """Train, score and export the quantum vision transformer."""


@qvit.command()
@_data
@_labels
@click.option("--seeds", type=click.IntRange(1, 1000), default=5)
@click.option("--epochs", type=click.IntRange(1, 10_000), default=15)
@click.option("--dimension", type=click.IntRange(2, 4096), default=8)
@click.option("--heads", type=click.IntRange(min=1), default=1)
@click.option("--blocks", type=click.IntRange(1, 64), default=1)
@click.option("--learning-rate", type=Number(0, 10, min_open=True), default=5e-4)
@click.option("--batch", type=click.IntRange(1, 4096), default=32)
@run_folder_option
@json_option
def train(
    data: tuple[Path, ...],
    labels: Path | None,
    seeds: int,
    epochs: int,
    learning_rate: float,
    batch: int,
    output: Path | None,
    as_json: bool,
    **sizes: Any,
) -> None:
    """Train the model and its classical twin on DATA: HDF5, Parquet, .npy or .npz files of jets."""
    with notice(LOADING):
        from qiattn.qvit import Architecture, JetClassifier, training
        from qiattn.runs.sections import conclude
        from qiattn.runs.store import Run, unused_folder

    folder = unused_folder(output, "qvit")
    JetClassifier(Architecture(**sizes))  # refuses bad sizes before any data is read
    jets = _read(data, labels)
    shapes = {
        name: Architecture(quantum=name == "quantum", image=jets.image, **sizes)
        for name in ("quantum", "classical")
    }
    splits = [jets.split(seed) for seed in range(seeds)]
    settings = {"data": [path.name for path in data], "jets": len(jets), "epochs": epochs}
    settings |= {"learning_rate": learning_rate, "batch": batch}
    with (
        recording(Run.create(folder, "qvit", "measured", settings | sizes)) as run,
        progress(total=len(shapes) * seeds * epochs, unit="epoch") as bar,
    ):

        def on_epoch(auc: float) -> None:
            bar.set_postfix(validation_auc=auc, refresh=False)
            bar.update()

        for seed, split in enumerate(splits):
            for name, shape in shapes.items():
                bar.set_description(f"{name}, seed {seed}")
                path = folder / f"{name}-{seed}.pt"
                model = training.train(
                    jets, shape, seed, epochs, path, on_epoch, rate=learning_rate, batch_size=batch
                )
                (validation, _), (test, roc) = (training.score(model, jets, s) for s in split[1:])
                found = {"validation_auc": validation, "test_auc": test, "roc": roc}
                found["summed_pt_auc"] = training.summed_pt_auc(jets, split)
                run.add([{"model": name, "seed": seed} | found])
    say(conclude(run, as_json))


@qvit.command("eval")
@click.argument("checkpoint", type=_EXISTING)
@_data
@_labels
@click.option(
    "--shots", type=click.IntRange(1, 10**7), help="Runs of each circuit, for shot noise."
)
@backend_option
@setting_options
@json_option
def evaluate(
    checkpoint: Path,
    data: tuple[Path, ...],
    labels: Path | None,
    shots: int | None,
    backend: str,
    config: Config | Plan,
    as_json: bool,
) -> None:
    """Give CHECKPOINT's AUC, with softmax and with QI-Attn for its attention map.

    On the jets that it was trained on, only its test split is scored.
    """
    with notice(LOADING):
        import numpy as np
        import torch

        from qiattn.qvit.training import Checkpoint, score
        from qiattn.torch.attention.seam import softmax_on
        from qiattn.torch.attention.softmax import qi_softmax_with_steps
        from qiattn.torch.kernels.heads import Heads

    if isinstance(config, Plan):
        raise InputError("a plan is for a language model: give settings instead")
    model, seed, trained_on = Checkpoint.load(checkpoint)
    if shots and not model.architecture.quantum:
        raise InputError(f"{checkpoint} is the classical twin, which has no circuits for --shots")
    with opened_backend(backend) as opened:
        jets = _read(data, labels)
        chosen = jets.split(seed).test if jets.fingerprint == trained_on else np.arange(len(jets))
        found, steps, softmax = {}, [], softmax_on(opened, Heads(config))

        def counting(scores: torch.Tensor) -> torch.Tensor:
            steps.append(qi_softmax_with_steps(scores, config)[1].flatten())
            return softmax(scores)

        for name in ("softmax", "qiattn"):
            for attention in model.attentions():
                attention.shots = shots
                if name == "qiattn":
                    attention.softmax = counting
            torch.manual_seed(config.seed)  # the same shots for both
            found[name] = score(model, jets, chosen)[0]
        rows = opened.counters().rows if opened else None
    amplified = torch.cat(steps).ne(0).double().mean().item()
    if as_json:
        request: dict[str, Any] = {
            "jets": len(chosen),
            "shots": shots,
            "backend": backend,
            "rows": rows,
        }
        request["amplified"] = amplified
        say(json.dumps(request | {"config": attrs.asdict(config), "auc": found}))
    else:
        noise = f", with the simulated noise of {shots} shots" if shots else ""
        say(f"AUC, measured on {len(chosen):,} jets{noise}")
        say(f"  softmax  {found['softmax']:.4f}\n  QI-Attn  {found['qiattn']:.4f}")
        say(f"{amplified:.1%} of attention rows were amplified" if amplified else _NOTHING_MARKED)


@qvit.command()
@click.argument("checkpoint", type=_EXISTING)
@click.option("--load", "x_i", required=True, help="A head's vector x_i, such as 1,0,-2,0,0,0,0,3.")
@click.option("--unload", "x_j", help="x_j. With it, the circuit measures the attention score.")
@click.option("--block", type=click.IntRange(min=0), default=0)
@click.option("--head", type=click.IntRange(min=0), default=0)
@json_option
def qasm(checkpoint: Path, x_i: str, x_j: str | None, block: int, head: int, as_json: bool) -> None:
    """Print a trained pyramid, between its loaders, as OpenQASM 2."""
    with notice(LOADING):
        import torch

        from qiattn.qvit.qasm import attention_circuit, state_circuit
        from qiattn.qvit.training import Checkpoint

    def vector(text: str) -> torch.Tensor:
        try:
            numbers = [float(each) for each in text.strip("[]() ").replace(",", " ").split()]
        except ValueError as error:
            raise InputError(f"{text!r} is not a list of numbers") from error
        return torch.tensor(numbers, dtype=torch.float64)

    model = Checkpoint.load(checkpoint).model
    if not model.architecture.quantum or block >= model.architecture.blocks:
        raise InputError(
            f"{checkpoint} has no circuit in a block {block}: it is {model.architecture}"
        )
    pyramid = model.attentions()[block].pyramid
    if x_j is None:
        program = state_circuit(vector(x_i), pyramid, head)
    else:
        program = attention_circuit(vector(x_i), vector(x_j), pyramid, head)
    say(json.dumps({"qasm": program}) if as_json else program.rstrip("\n"))


def _read(paths: tuple[Path, ...], labels: Path | None) -> "Jets":
    from qiattn.qvit.jets import Jets
    from qiattn.qvit.readers import read_jets

    if labels and len(paths) > 1:
        raise InputError("--labels goes with one .npy file")
    chunks = (chunk for path in paths for chunk in read_jets(path, labels))
    return Jets(progress(chunks, desc="reading", unit="chunk"))
