"""The GPU's kernels and whole models beside torch's SDPA, measured in one run, in float16.

Exits with 1 if a check fails or a target is missed.
"""

import sys
from statistics import median

import attrs
import click
import torch

from qiattn import Config, InputError
from qiattn.cli import doctor_gpu
from qiattn.diagnostics.kernel_speed import CONTEXTS
from qiattn.placement import Placement
from qiattn.testbed.bench import Bench
from qiattn.testbed.random_model import RandomModel
from qiattn.testbed.shapes import SHAPES
from qiattn.testbed.workloads import PRESETS

#: The most time that each kernel may take, as a multiple of torch's.
MOST_RATIO = {"decode": 1.25, "prefill": 1.7, "softmax": 1.5, "search": 1 / 1.5}
MOST_MODEL_LOSS = 0.05


def _token_times(name: str, context: int, device: str) -> list[float]:
    """Seconds for a token, with QI-Attn and with SDPA."""
    workload = attrs.evolve(PRESETS["dialogue"], prompt_tokens=context, new_tokens=33)
    bench = Bench(RandomModel(name, Placement(device, "float16"), workload), Config())
    rounds = [
        [median(bench.serve(each, workload).between_tokens_s) for each in ("qiattn", "softmax")]
        for _ in range(4)
    ]
    return [median(times[1:]) for times in zip(*rounds, strict=True)]


@click.command(help=__doc__)
@click.option("--device", default="cuda", show_default=True)
def main(device: str) -> None:
    report = doctor_gpu.examine(device)
    click.echo("\n".join(doctor_gpu.describe(report)))
    missed = not report["self_test"]["passed"] or any(
        each["seconds"] > MOST_RATIO[each["kernel"]] * each["torch_seconds"]
        for each in report["kernel_timings"]
        if each["kernel"] != "search" or (each["context"], each["batch"]) == (max(CONTEXTS), 8)
    )
    click.echo(
        "\n| Model, random weights | Context | Tokens a second | With SDPA |\n|---|---|---|---|"
    )
    for name in SHAPES:
        for context in CONTEXTS:
            torch.cuda.empty_cache()
            try:
                ours, theirs = _token_times(name, context, device)
            except (InputError, torch.cuda.OutOfMemoryError):
                click.echo(f"| {name} | {context} | does not fit | |")
                continue
            click.echo(f"| {name} | {context} | {1 / ours:.1f} | {1 / theirs:.1f} |")
            missed |= theirs / ours < 1 - MOST_MODEL_LOSS
    sys.exit(missed)


if __name__ == "__main__":
    main()
