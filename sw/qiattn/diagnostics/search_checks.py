"""Holds a device's search kernel to the float64 reference. The tests use the same cases."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from qiattn.diagnostics.kernel_checks import EVERY_SETTING, TOLERANCES, Case
from qiattn.search import Found, Search, search_reference
from qiattn.torch.attention.call import Call
from qiattn.torch.attention.pages import Pages
from qiattn.torch.attention.searching import search_step
from qiattn.torch.kernels.heads import Heads

# Rounding may put a token at the bound on either side of it. It has little mass, by definition.
_BOUND_ERROR, _BOUND_TOKENS = 2e-3, 0.02
#: High enough that most of a short context is left unfetched.
LEVEL = 4.0


def search_cases() -> Iterator[Case]:
    """Each feature of a decode step that the search serves."""
    features: list[dict[str, Any]] = [
        {"configs": EVERY_SETTING, "groups": 2, "dtype": torch.float32},
        {"configs": EVERY_SETTING[3:7], "groups": 4, "dtype": torch.float32, "size": 130},
        {"configs": EVERY_SETTING[5:7] * 9, "size": 3},
        {"batch": 2, "strided": True, "dtype": torch.bfloat16},
        {"window": 400},
        {"padded": True, "batch": 2},
        {"width": 24, "value_width": 40},
        {"width": 96},
        {"width": 256, "dtype": torch.float32},
    ]
    return (Case(queries=1, keys=700, **feature) for feature in features)


def search_error(case: Case, device: torch.device | str, level: float = LEVEL) -> float:
    """The error of the output or of the count of fetched tokens, as a share of what is allowed."""
    call, pages = case.call(device), Pages(case.window)
    for part in (slice(-1), slice(-1, None)):
        pages.append(call.key[:, :, part], call.value[:, :, part])
    padding = call.mask.padding
    if padding is not None:
        # Holes all over would leave no page to be coded.
        padding[:, case.keys // 2 + 100 :] = True
    seen = call.mask._replace(
        padding=None if padding is None else padding[:, pages.first_seen(case.keys - 1) :]
    )
    output, counts = search_step(
        call._replace(mask=seen), pages, Heads(case.configs), level, case.keys
    )

    found = list(exact_search(case, call, level))
    expected = np.concatenate([each.output for each in found])
    errors = np.abs(output.double().cpu().numpy().reshape(expected.shape) - expected).max(-1)
    allowed = TOLERANCES[case.dtype] + 4e-6 * case.size + _BOUND_ERROR * (level > 0)
    fetched = np.array([each.fetched.sum() for each in found])
    miscounts = np.abs(counts.sum(0).flatten().cpu().numpy() - fetched) / (
        1 + _BOUND_TOKENS * fetched
    )
    shares = errors / np.maximum(np.abs(expected).max(-1), 1) / allowed
    return float(np.max([*shares, *miscounts]))


def exact_search(case: Case, call: Call, level: float) -> Iterator[Found]:
    """The reference's result for each sequence and key/value head."""
    queries, keys, values = (each.double().cpu().numpy() for each in call[:3])
    members = len(case.configs) // case.groups
    for batch, group in np.ndindex(case.batch, case.groups):
        live = np.arange(case.keys) >= case.keys - (case.window or case.keys)
        if call.mask.padding is not None:
            live &= call.mask.padding[batch].cpu().numpy()
        own = slice(group * members, (group + 1) * members)
        yield search_reference(
            *(queries[batch, own, 0], keys[batch, group], values[batch, group]),
            *(list(case.configs[own]), Search(level)),
            scale=call.scale,
            live=live,
        )
