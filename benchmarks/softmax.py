"""``qi_softmax`` beside ``torch.softmax`` and the step-by-step operator, measured in one run.

Calls take turns, and each figure is a median. Exits with 1 if a target is missed.
"""

import subprocess
import sys
from collections.abc import Callable
from functools import partial
from statistics import median
from time import perf_counter

import click
import torch

from qiattn import Config, reference
from qiattn.logits import MASK_GAP
from qiattn.torch import qi_softmax

MOST_TIMES_SOFTMAX = 2
LEAST_TIMES_STEPWISE = 20
MOST_START_S = 2
_SHAPES = [(32, 1, 128), (32, 1, 1024), (9, 1, 777), (32, 1, 16_384)]
_SHAPES += [(12, 128, 128), (12, 512, 1024), (12, 2048, 2048)]
# The second marks something in every row, and takes all its steps: the slowest case.
_CONFIGS = {"default": Config(), "r = 8, every row": Config.paper(iterations=8, oracle="relative")}
_START = """
import time, torch
start = time.perf_counter()
from qiattn.torch import qi_softmax
qi_softmax(torch.ones(3, 5)), qi_softmax(torch.ones(300, 500))
print(time.perf_counter() - start)
"""


def medians(calls: list[Callable[[], object]], repeats: int, rounds: int) -> list[float]:
    """Seconds for each call."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds + 1):
        for call, own in zip(calls, times, strict=True):
            start = perf_counter()
            for _ in range(repeats):
                call()
            own.append((perf_counter() - start) / repeats)
    return [median(own[1:]) for own in times]


def _stepwise(logits: torch.Tensor, config: Config = Config.paper()) -> torch.Tensor:
    """The paper's setting, by the operator's definition, in float32 torch."""
    live = logits >= logits.amax(-1, keepdim=True) - MASK_GAP
    p, n = logits.softmax(-1), live.sum(-1, keepdim=True)
    psi, marked = p.sqrt(), p >= config.threshold
    for _ in range(config.iterations):
        psi = torch.where(marked, -psi, psi)
        psi = (2 * psi.sum(-1, keepdim=True) / n - psi) * live
    amplified = psi**2 / (psi**2).sum(-1, keepdim=True)
    return torch.lerp(p, amplified, config.weight * marked.any(-1, keepdim=True).float())


@click.command(help=__doc__)
@click.option("--rounds", default=9, show_default=True)
def main(rounds: int) -> None:
    check = (3 * torch.randn(50, 40)).index_fill(1, torch.tensor(7), -torch.inf)
    expected = torch.from_numpy(reference(check, Config.paper())).float()
    torch.testing.assert_close(_stepwise(check), expected, atol=1e-4, rtol=0)
    missed = False
    click.echo(f"{torch.get_num_threads()} threads. Time, as a multiple of torch.softmax's:")
    click.echo(f"{'shape':>16}{'softmax us':>12}" + "".join(f"{n:>18}" for n in _CONFIGS), nl=False)
    click.echo(f"{'step by step':>15}")
    for shape in _SHAPES:
        logits = 3 * torch.randn(shape)
        calls = [partial(torch.softmax, logits, -1)]
        calls += [partial(qi_softmax, logits, config) for config in _CONFIGS.values()]
        plain, *ours = medians(calls, max(1, 2_000_000 // logits.numel()), rounds)
        (stepwise,) = medians([partial(_stepwise, logits)], 1, 3)
        ratios = "".join(f"{each / plain:18.2f}" for each in ours)
        name = " x ".join(map(str, shape))
        click.echo(f"{name:>16}{1e6 * plain:12.1f}{ratios}{stepwise / plain:15.1f}")
        missed |= max(ours) > MOST_TIMES_SOFTMAX * plain
        missed |= shape[1] > 1 and stepwise < LEAST_TIMES_STEPWISE * ours[0]
    start_s = float(subprocess.check_output([sys.executable, "-c", _START], timeout=600))
    click.echo(f"A second process is ready {start_s:.2f} s after importing torch")
    sys.exit(missed or start_s > MOST_START_S)


if __name__ == "__main__":
    main()
