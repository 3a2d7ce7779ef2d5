"""Holds the fused kernels of a device to the float64 reference. The tests use the same cases."""

from collections.abc import Iterator
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor

from qiattn.accuracy import distance
from qiattn.config import ORDERS, Config
from qiattn.diagnostics.stimulus import random_rows
from qiattn.reference import reference
from qiattn.torch.attention.call import Call
from qiattn.torch.attention.fused import fused
from qiattn.torch.attention.mask import Mask
from qiattn.torch.attention.softmax import qi_softmax
from qiattn.torch.kernels.heads import Heads

#: The most that a row may be off, as a share of its largest number. It is mostly rounding.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 3e-3, torch.bfloat16: 2.5e-2}
#: A head for each order and oracle, one that marks many keys, and one that is plain softmax.
EVERY_SETTING = (
    *(Config(order=order, budget=0.2, threshold=0.2) for order in ORDERS),
    Config.paper(iterations=3, oracle="relative", threshold=1),
    Config(order="reversed", iterations=2, oracle="relative", threshold=0.01, weight=1),
    Config(iterations=0),
)
_TWO_SETTINGS = (Config(budget=0.2), Config.paper(oracle="relative", threshold=0.5))


@attrs.frozen(kw_only=True)
class Case:
    """A call of attention on generated heads, each of which has a sink and a favourite key.

    Attributes:
        groups: key/value heads. There is a query head for each of ``configs``.
        causal: with the last query at the last key, less ``unfilled`` keys as in a static cache.
        padded: the sequences start with some padding, and have holes.
        packed: each sequence is several documents.
        size: multiplies the logits. At 130, many keys are too far below the largest to count.
        strided: the tensors are views, with the heads inside the tokens.
    """

    queries: int
    keys: int
    batch: int = 1
    configs: tuple[Config, ...] = _TWO_SETTINGS
    groups: int = 1
    width: int = 64
    value_width: int | None = None
    dtype: torch.dtype = torch.float16
    causal: bool = True
    unfilled: int = 0
    window: int | None = None
    padded: bool = False
    packed: bool = False
    softcap: float | None = None
    size: float = 1.0
    strided: bool = False

    def __str__(self) -> str:
        changed = attrs.asdict(self, recurse=False, filter=lambda f, value: value != f.default)
        if "configs" in changed:
            changed["configs"] = len(self.configs)
        return " ".join(f"{name}={value}".replace("torch.", "") for name, value in changed.items())

    def call(self, device: torch.device | str) -> Call:
        """Always the same inputs."""
        rng, heads = np.random.default_rng(self.queries + self.keys), len(self.configs)
        query = rng.normal(size=(self.batch, heads, self.queries, self.width))
        key = rng.normal(size=(self.batch, self.groups, self.keys, self.width))
        value = rng.normal(size=(*key.shape[:3], self.value_width or self.width)) + 1
        key[..., :2] = 0
        key[:, :, 0, 0] = key[:, :, rng.integers(self.keys), 1] = self.width**0.5
        query[..., :2] = np.log(self.keys) + rng.uniform(-2, 4, query[..., :2].shape)

        def placed(array: np.ndarray) -> Tensor:
            tensor = torch.tensor(array, device=device).to(self.dtype)
            wider = torch.cat([tensor, tensor], -1).transpose(1, 2).contiguous().transpose(1, 2)
            return wider[..., : array.shape[-1]] if self.strided else tensor

        mask = Mask(self.keys - self.unfilled - self.queries if self.causal else None, self.window)
        if self.padded:
            padding = rng.random((self.batch, self.keys)) < 0.9
            padding[0, : self.keys // 2] = False
            mask = mask._replace(padding=torch.tensor(padding, device=device))
        if self.packed:
            edges = np.array([0, 5, self.keys // 2, self.keys])
            own = np.searchsorted(edges, np.arange(self.keys), "right")[-self.queries :]
            spans = np.stack([edges[own - 1], edges[own]], -1)[None]
            mask = mask._replace(spans=torch.tensor(spans, dtype=torch.int32, device=device))
        scale = self.size * self.width**-0.5
        return Call(placed(query), placed(key), placed(value), mask, scale, self.softcap)


def attention_cases() -> Iterator[Case]:
    """Each feature, for a prefill and for a decode step."""
    features: list[dict[str, Any]] = [
        {"configs": EVERY_SETTING, "groups": 2},
        {"configs": EVERY_SETTING[3:7], "groups": 4, "dtype": torch.float32, "size": 130},
        {"causal": False, "batch": 2, "strided": True},
        {"unfilled": 30, "window": 100},
        {"padded": True, "batch": 2},
        {"padded": True, "window": 150, "softcap": 8.0, "dtype": torch.bfloat16},
        {"packed": True},
        {"packed": True, "causal": False, "dtype": torch.float32},
        {"width": 32, "dtype": torch.bfloat16},
        {"width": 96, "groups": 2, "strided": True},
        {"width": 128, "value_width": 40},
        {"width": 256},
        {"width": 256, "dtype": torch.float32},
    ]
    for feature in features:
        yield Case(queries=150, keys=270, **feature)
        yield Case(queries=1, keys=700, **feature)
    yield Case(queries=1, keys=100, configs=EVERY_SETTING * 3)


def attention_error(case: Case, device: torch.device | str) -> float:
    """The largest error of the fused kernel, as a share of what is allowed."""
    call = case.call(device)
    expected, is_borderline = exact_attention(call, case.configs)
    found = fused(call, Heads(case.configs)).double().cpu().numpy()
    # Float32 rounds the logits in proportion to their size.
    allowed = TOLERANCES[case.dtype] + 4e-6 * case.size
    errors = np.abs(found - expected).max(-1) / np.maximum(np.abs(expected).max(-1), 1)
    return float(errors[~is_borderline].max() / allowed)


def exact_attention(call: Call, configs: tuple[Config, ...]) -> tuple[np.ndarray, np.ndarray]:
    """The output by the reference, and which of its rows are too near a decision to judge."""
    query, key, value = (each.double().cpu().numpy() for each in call[:3])
    key, value = (each.repeat(len(configs) // key.shape[1], 1) for each in (key, value))
    logits = call.scale * query @ key.swapaxes(-1, -2)
    if call.softcap:
        logits = call.softcap * np.tanh(logits / call.softcap)
    logits = np.where(_is_seen(call.mask, *logits.shape[-2:]), logits, -np.inf)
    probs = [reference(logits[:, head], config) for head, config in enumerate(configs)]
    gaps = [distance(logits[:, head], probs[head], config) for head, config in enumerate(configs)]
    return np.stack(probs, 1) @ value, np.isnan(np.stack(gaps, 1))


def softmax_error(width: int, dtype: torch.dtype, device: torch.device | str) -> float:
    """The largest error of ``qi_softmax`` and of its gradient, as a share of what is allowed."""
    rng, shape = np.random.default_rng(width), (len(EVERY_SETTING), 5, width)
    rows = random_rows(rng, np.full(shape[0] * shape[1], width)).reshape(shape)
    logits = torch.tensor(rows, device=device).to(dtype).requires_grad_()
    wide = logits.detach().cpu().double().requires_grad_()
    upstream = torch.tensor(rng.normal(size=shape)).to(dtype)
    probs = qi_softmax(logits, EVERY_SETTING)
    probs.backward(upstream.to(device))
    qi_softmax(wide, EVERY_SETTING).backward(upstream.double())
    assert logits.grad is not None
    assert wide.grad is not None

    heads = zip(
        wide.detach().numpy(), probs.detach().double().cpu().numpy(), EVERY_SETTING, strict=True
    )
    gaps = np.stack([distance(*head) for head in heads])
    slips = (logits.grad.cpu() - wide.grad).abs().amax(-1) / wide.grad.abs().amax(-1).clamp(min=1)
    is_judged = ~np.isnan(gaps) | probs.isnan().any(-1).cpu().numpy()
    return float(np.maximum(gaps, slips.numpy())[is_judged].max() / TOLERANCES[dtype])


def _is_seen(mask: Mask, queries: int, keys: int) -> np.ndarray:
    """The mask by its definition, as ``[batch or 1, 1, queries, keys]``."""
    query, key = np.arange(queries)[:, None], np.arange(keys)
    is_seen = np.ones((1, 1, queries, keys), bool)
    if mask.causal_offset is not None:
        is_seen &= key <= query + mask.causal_offset
        is_seen &= key > query + mask.causal_offset - (mask.window or np.inf)
    if mask.spans is not None:
        spans = mask.spans.cpu().numpy()[:, None]
        is_seen = is_seen & (key >= spans[..., :1]) & (key < spans[..., 1:])
    if mask.padding is not None:
        is_seen = is_seen & mask.padding.cpu().numpy()[:, None, None]
    return is_seen
