"""A model's predictions under QI-Attn beside the unmodified model's, on the same tokens."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np
import torch
from scipy import stats
from torch import Tensor

from qiattn.backends import Backend
from qiattn.config import Config
from qiattn.errors import InputError
from qiattn.plan import Plan
from qiattn.quality.amplified import count_amplified, rows_to_count
from qiattn.quality.decoding import Decoding
from qiattn.quality.loss_scale import not_finite
from qiattn.quality.predictions import Predictions, loaded_as
from qiattn.quality.windows import batches, losses
from qiattn.search import Search
from qiattn.torch.attention.call import Attended, Call
from qiattn.torch.huggingface.layers import QiAttention
from qiattn.torch.huggingface.switch import replaced

# Each scored token is a decode step of the search, so this bounds the time for a window.
_MOST_DECODED_BY_DEFAULT = 1024

#: Told of each number of windows done.
Progress = Callable[[int], object]


@attrs.frozen(kw_only=True)
class Comparison:
    """Two perplexities. ``change`` is their ratio less 1, with its 95% interval."""

    windows: int
    baseline: float
    perplexity: float
    change: float
    interval: tuple[float, float]

    @classmethod
    def of(cls, baseline: np.ndarray, tried: np.ndarray) -> "Comparison":
        """From each window's loss. Pairing them cancels how hard each window is."""
        differences = tried - baseline
        mean = differences.mean()
        margin = stats.sem(differences) * stats.t.ppf(0.975, len(differences) - 1)
        return cls(
            windows=len(differences),
            baseline=float(np.exp(baseline.mean())),
            perplexity=float(np.exp(tried.mean())),
            change=float(np.expm1(mean)),
            interval=(float(np.expm1(mean - margin)), float(np.expm1(mean + margin))),
        )

    def __str__(self) -> str:
        return (
            f"{self.change:+.2%} (95% interval {self.interval[0]:+.2%} to {self.interval[1]:+.2%})"
        )


@attrs.frozen
class Agreement:
    """How close one run's next-token distributions are to those of a reference run.

    Attributes:
        kl: the mean of KL(reference || run), in nats.
        top1: the share of tokens at which both have the same likeliest token.
    """

    kl: float
    top1: float


@attrs.frozen(kw_only=True)
class Evaluation:
    """What a setting does to a model. The lists are by layer, then by head.

    Attributes:
        scored: the tokens at the end of each window that every figure is for.
        kl, top1: the :class:`Agreement` with the unmodified model.
        bfloat16: the unmodified model's agreement in bfloat16 with itself in a more precise type.
        counted_rows: how many of a window's ``scored`` rows the next two were counted on.
        amplified: the share of rows that took a step.
        moved: the probability moved from where softmax puts it, on average over all rows.
        search_kl: the KL from the same setting without the search, in floating point.
        fetched_share: the share of the cached tokens that decode steps fetched.
        fetched: the same for each key/value head. These three are None without a search.
    """

    comparison: Comparison
    scored: int
    kl: float
    top1: float
    bfloat16: Agreement | None
    counted_rows: int
    amplified: list[list[float]]
    moved: list[list[float]]
    search_kl: float | None
    fetched_share: float | None
    fetched: list[list[float]] | None


@torch.no_grad()
def score(model: Any, windows: Tensor, progress: Progress = int) -> np.ndarray:
    """Each window's loss, with whatever attention the model has."""
    found = []
    for batch in batches(windows):
        found += losses(model, batch).tolist()
        progress(len(batch))
    return np.array(found)


@torch.no_grad()
def evaluate(
    model: Any,
    windows: Tensor,
    config: Config | Plan,
    backend: Backend | None = None,
    progress: Progress = int,
    *,
    search: Search | None = None,
    scored: int | None = None,
    brief: bool = False,
) -> Evaluation:
    """Compare a setting with the unmodified model.

    Args:
        model: must not be enabled, and is left so.
        windows: ``[windows, tokens]`` ids.
        config: the operator's settings, or a plan.
        backend: where the operator runs, if not where the model is. With a search it runs only
            the decode steps, so the run that they are compared with is in floating point.
        progress: told of each window once, when all its passes are done.
        search: if given, the scored tokens are predicted by decode steps that search.
        scored: how many tokens at the end of each window count. By default all but the first,
            or with a search the last half, up to 1,024.
        brief: leave out ``bfloat16``, which needs a copy of the model, ``amplified`` and ``moved``.
    """
    context = windows.shape[1]
    scored = _tokens_to_score(context, scored, search)
    exact = QiAttention(model, config, backend, search)
    decoding = Decoding(exact, prompt=context - 1 - scored) if search else None
    counted = [] if brief else rows_to_count(context, scored)
    # For each layer: rows, amplified rows and probability moved, by head.
    totals: dict[str, Any] = defaultdict(int)

    def observed(name: str, call: Call) -> Attended:
        if counted:
            totals[name] += count_amplified(call, exact.heads(name, call).config, counted)
        return (decoding or exact)(name, call)

    # Each figure of agreement is between two runs, of which the first is the reference.
    pairs = {"setting": ("unmodified", "tried")}
    if search:
        pairs["search"] = ("unsearched", "tried")
    twin = None
    if not brief:
        # A model that is in bfloat16 already would agree with itself, so its copy is the wider.
        is_bfloat16 = model.dtype == torch.bfloat16
        twin = loaded_as(model, torch.float32 if is_bfloat16 else torch.bfloat16)
        pairs["bfloat16"] = ("twin", "unmodified") if is_bfloat16 else ("unmodified", "twin")

    scores = _Scores(pairs)
    for batch in batches(windows.to(model.device)):
        with replaced(model, observed):
            runs = {"tried": Predictions(model, batch, scored)}
        if search:
            with replaced(model, exact):
                runs["unsearched"] = Predictions(model, batch, scored)
        runs["unmodified"] = Predictions(model, batch, scored)
        if twin is not None:
            runs["twin"] = Predictions(twin, batch, scored)
        scores.add(runs, batch[:, -scored:].flatten())
        if not scores.are_finite():
            raise not_finite("losses", model.dtype)
        progress(len(batch))

    counts = list(decoding.counts.values()) if decoding else []
    fetched, seen = torch.cat(counts, 1).sum(1).tolist() if counts else (0, 0)
    return Evaluation(
        comparison=scores.comparison(len(windows)),
        scored=scored,
        **attrs.asdict(scores.agreement("setting")),
        bfloat16=None if brief else scores.agreement("bfloat16"),
        counted_rows=sum(map(len, counted)),
        amplified=[(amplified / rows).tolist() for rows, amplified, _ in totals.values()],
        moved=[(moved / rows).tolist() for rows, _, moved in totals.values()],
        search_kl=scores.agreement("search").kl if search else None,
        fetched_share=fetched / seen if search else None,
        fetched=[(layer[0] / layer[1]).tolist() for layer in counts] if search else None,
    )


def _tokens_to_score(context: int, scored: int | None, search: Search | None) -> int:
    if scored is None:
        return min(context // 2, _MOST_DECODED_BY_DEFAULT) if search else context - 1
    if not 0 < scored < context:
        raise InputError(
            f"a window of {context} tokens has 1 to {context - 1} to score, not {scored}"
        )
    return scored


class _Scores:
    """Each scored token's loss in two of the runs, and its agreement in each pair of runs."""

    def __init__(self, pairs: dict[str, tuple[str, str]]) -> None:
        self._pairs = pairs
        self._losses: dict[str, list[Tensor]] = {"unmodified": [], "tried": []}
        self._agreements: dict[str, list[Tensor]] = defaultdict(list)

    def add(self, runs: dict[str, Predictions], targets: Tensor) -> None:
        for blocks in zip(*(run.blocks() for run in runs.values()), strict=True):
            log_probs = dict(zip(runs, blocks, strict=True))
            here, targets = targets.tensor_split([len(blocks[0])])
            for run, found in self._losses.items():
                found.append(-log_probs[run].gather(1, here[:, None]))
            for name, (reference, run) in self._pairs.items():
                self._agreements[name].append(_agreement(log_probs[reference], log_probs[run]))

    def are_finite(self) -> bool:
        return all(torch.cat(found).isfinite().all() for found in self._losses.values())

    def comparison(self, windows: int) -> Comparison:
        by_token = (torch.cat(found).cpu().double() for found in self._losses.values())
        return Comparison.of(*(each.view(windows, -1).mean(1).numpy() for each in by_token))

    def agreement(self, name: str) -> Agreement:
        kl, top1 = torch.cat(self._agreements[name]).cpu().double().mean(0).tolist()
        return Agreement(max(kl, 0.0), top1)  # rounding can take a KL of 0 just below it


def _agreement(reference: Tensor, other: Tensor) -> Tensor:
    """``[tokens, 2]``: the KL, and 1 if the likeliest token is the same. From log-probabilities."""
    # A token that the model rules out gives NaN here, and adds nothing.
    kl = (reference - other).mul_(reference.exp()).nansum(1)
    return torch.stack([kl, reference.argmax(1) == other.argmax(1)], 1)
