"""Learning each head's settings from a text.

One backward pass under plain softmax tells what every candidate would do for every head, because
the output is linear in the weight. Each head takes its best, and Adam then fits the weights.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import attrs
import torch
from torch import Tensor

from qiattn.config import Config, Oracle, Order
from qiattn.plan import Plan
from qiattn.quality.evaluate import Comparison, Progress, score
from qiattn.quality.loss_scale import LossScale
from qiattn.quality.windows import batches, losses
from qiattn.torch.attention.blocks import in_blocks
from qiattn.torch.attention.softmax import qi_softmax, qi_softmax_with_weights
from qiattn.torch.huggingface.layers import fingerprint
from qiattn.torch.huggingface.switch import enabled, replaced

#: Enough text to learn from, unless more is asked for.
TOKENS = 1 << 15
#: One window in this many is held out.
HELD_OUT = 4
_SOFTMAX = Config(iterations=0, order="fixed")
# Fixed steps sharpen a head and reversed ones flatten it. Odd counts would scramble the rest.
_ORDERS: tuple[Order, ...] = ("fixed", "reversed")
_THRESHOLDS: dict[Oracle, list[float]] = {"absolute": [0.02, 0.1, 0.3, 0.7], "relative": [0.1, 1.0]}
_CANDIDATES = [
    Config(order=order, iterations=steps, oracle=oracle, threshold=threshold, weight=1)
    for order, steps in itertools.product(_ORDERS, (2, 6))
    for oracle, thresholds in _THRESHOLDS.items()
    for threshold in thresholds
]
# A head is left alone unless its slope is this many standard errors: the best of 24 may be luck.
_LEAST_EVIDENCE = 4
# Each head learns a multiple of its own Newton step, which starts small because all move at once.
_FIRST_MULTIPLE, _LEARNING_RATE = 0.4, 0.04


def split(windows: Tensor) -> tuple[Tensor, Tensor]:
    """The windows to learn from, shuffled, and those held out."""
    is_held = torch.arange(len(windows)) % HELD_OUT == HELD_OUT - 1
    training = windows[~is_held]
    order = torch.randperm(len(training), generator=torch.Generator().manual_seed(0))
    return training[order], windows[is_held]


def calibrate(
    model: Any, name: str, windows: Tensor, progress: Progress = int
) -> tuple[Plan, Comparison]:
    """A plan, and how it does on the windows held out. Each window goes through twice."""
    training, held_out = split(windows)
    choices, newton = _survey(model, batches(training), progress)
    multiples = {layer: torch.full_like(each, _FIRST_MULTIPLE) for layer, each in newton.items()}

    def weights(layer: str) -> Tensor:
        return (newton[layer] * multiples[layer]).clamp(max=1)

    def softmax(layer: str, logits: Tensor) -> Tensor:
        return qi_softmax_with_weights(logits, choices[layer], weights(layer))

    fit(model, training, softmax, list(multiples.values()), _LEARNING_RATE, progress)
    layers = {
        layer: tuple(
            attrs.evolve(choice, weight=round(weight, 4)) if weight > 1e-4 else _SOFTMAX
            for choice, weight in zip(heads, weights(layer).tolist(), strict=True)
        )
        for layer, heads in choices.items()
    }
    plan = Plan(model=name, fingerprint=fingerprint(model, layers), layers=layers)
    with enabled(model, plan):
        tried = score(model, held_out, progress)
    check = Comparison.of(score(model, held_out, progress), tried)
    record = {"context": windows.shape[1], "windows": len(training), "held_out": str(check)}
    return attrs.evolve(plan, calibration=record), check


def fit(
    model: Any,
    windows: Tensor,
    softmax: Callable[[str, Tensor], Tensor],
    parameters: list[Tensor],
    rate: float,
    progress: Progress = int,
) -> None:
    """A pass of Adam over parameters that ``softmax(layer, logits)`` uses. None goes below 0."""
    optimiser = torch.optim.Adam([each.requires_grad_() for each in parameters], rate)
    steps = batches(windows)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, len(steps))
    loss_scale = LossScale(model.dtype)

    def backward(batch: Tensor, scale: float) -> Sequence[Tensor]:
        loss = losses(model, batch).mean() * scale
        return torch.autograd.grad(loss, parameters, materialize_grads=True)

    with _learning(model, softmax):
        for batch in steps:
            gradients = loss_scale.unscaled(partial(backward, batch))
            for each, gradient in zip(parameters, gradients, strict=True):
                each.grad = gradient
            optimiser.step()
            schedule.step()
            for each in parameters:
                each.detach().clamp_(min=0)
            progress(len(batch))


def _survey(
    model: Any, steps: tuple[Tensor, ...], progress: Progress
) -> tuple[dict[str, tuple[Config, ...]], dict[str, Tensor]]:
    """Each head's most promising candidate, and Newton's step in its weight."""
    # By candidate and head: the loss's slope in the weight, and its rows' squares for a curvature.
    slopes: dict[str, Any] = defaultdict(int)
    curvatures: dict[str, Any] = defaultdict(lambda: 1e-12)
    # The latest backward pass's slopes by row, each with its layer. They are added to the totals
    # only once that pass is known not to have overflowed.
    noted: list[tuple[str, Tensor]] = []
    loss_scale = LossScale(model.dtype)

    def note(layer: str, logits: Tensor, gradient: Tensor) -> None:
        plain, *tried = (
            qi_softmax(logits, config).mul_(gradient).sum(-1) for config in (_SOFTMAX, *_CANDIDATES)
        )
        noted.append((layer, (torch.stack(tried) - plain).float()))

    def softmax(layer: str, logits: Tensor) -> Tensor:
        probs = qi_softmax(logits.requires_grad_(), _SOFTMAX)
        probs.register_hook(partial(note, layer, logits.detach()))
        slopes.setdefault(layer, 0)  # keeps the layers in the model's order
        return probs

    def backward(batch: Tensor, scale: float) -> Sequence[Tensor]:
        noted.clear()
        (losses(model, batch).sum() * batch.shape[1] * scale).backward()
        return [by_row for _, by_row in noted]

    with _learning(model, softmax):
        for batch in steps:
            unscaled = loss_scale.unscaled(partial(backward, batch))
            for (layer, _), by_row in zip(noted, unscaled, strict=True):
                slopes[layer] += by_row.sum((1, 3))
                curvatures[layer] += by_row.square().sum((1, 3))
            progress(len(batch))

    choices, newton = {}, {}
    for layer, slope in slopes.items():
        evidence, best = (-slope / curvatures[layer].sqrt()).max(0)
        choices[layer] = tuple(_CANDIDATES[index] for index in best.tolist())
        step = (-slope / curvatures[layer]).gather(0, best[None])[0]
        newton[layer] = step.clamp(0, 1) * (evidence > _LEAST_EVIDENCE)
    return choices, newton


def with_softmax(
    model: Any, softmax: Callable[[str, Tensor], Tensor]
) -> AbstractContextManager[None]:
    """Attention goes through ``softmax(layer, logits)`` for the length of a ``with`` block."""
    return replaced(model, lambda layer, call: in_blocks(call, partial(softmax, layer)))


@contextmanager
def _learning(model: Any, softmax: Callable[[str, Tensor], Tensor]) -> Iterator[None]:
    """The model's own weights take no gradients meanwhile."""
    trainable = [each for each in model.parameters() if each.requires_grad]
    model.requires_grad_(False)
    try:
        with with_softmax(model, softmax), torch.enable_grad():
            yield
    finally:
        for each in trainable:
            each.requires_grad_()
