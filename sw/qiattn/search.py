"""The search, which docs/search.md defines: its setting, and the definition in float64."""

import math
from numbers import Real
from typing import NamedTuple

import attrs
import numpy as np

from qiattn.config import Config
from qiattn.errors import InputError
from qiattn.reference import reference

#: Tokens in a page, and the cells that a page's range in each channel is cut into.
PAGE, CELLS = 64, 4
#: A shorter context is searched as carefully as one of this many tokens.
LEAST_TOKENS = 4096
#: The host reads a context of up to this many tokens whole: most of it would be fetched anyway.
LONGEST_UNSEARCHED = 512
#: A page's doubt is the variance of its estimates' errors, but at most this many of their
#: standard deviations.
MOST_DEVIATIONS = 4.0
#: It counts against the page's share of Z as far as it exceeds this.
TRUSTED_DOUBT = 4.0


@attrs.frozen
class Search:
    """Decoding that fetches only the part of its cache that matters.

    Attributes:
        level: a token is fetched if its probability may be ``level / max(tokens, 4096)`` or more.
            A higher level fetches less. At 0 everything is fetched, and attention is exact.
    """

    level: float = 2.0

    def __attrs_post_init__(self) -> None:
        level: object = self.level
        if (
            isinstance(level, bool)
            or not isinstance(level, Real)
            or not 0 <= float(level) < math.inf
        ):
            raise InputError(f"level must be a finite number, 0 or more, not {level!r}")
        object.__setattr__(self, "level", float(level))


def check_search(search: object) -> None:
    """Refuse anything but a :class:`Search` or None, such as True or a bare level."""
    if search is not None and not isinstance(search, Search):
        raise InputError(f"search must be a qiattn.Search or None, not {search!r}")


class Found(NamedTuple):
    """The ``[query heads, value width]`` output, and whether each token was fetched."""

    output: np.ndarray
    fetched: np.ndarray


def search_reference(
    queries: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    configs: list[Config],
    search: Search,
    *,
    scale: float,
    live: np.ndarray | None = None,
) -> Found:
    """One decode step of one key/value head, as plainly as it can be written.

    Args:
        queries: ``[query heads, width]``, of the heads that share these keys.
        keys: ``[tokens, width]``, the newest last.
        values: ``[tokens, value width]``.
        configs: one for each query head.
        search: the level.
        scale: a logit is this times the product of a query and a key.
        live: False for each token that a mask hides. At least one is True.
    """
    queries, keys, values = (np.asarray(each, np.float64) for each in (queries, keys, values))
    live = np.ones(len(keys), bool) if live is None else live
    logits = np.where(live, scale * queries @ keys.T, -np.inf)

    estimates, doubts, stand_ins = logits.copy(), np.zeros_like(logits), values.copy()
    is_sure = live.copy()
    for start in range(0, len(keys) - PAGE, PAGE):  # every page but the newest token's
        page = slice(start, start + PAGE)
        if live[page].all():
            coded, step = _coded(keys[page])
            estimates[:, page] = scale * queries @ coded.T
            variance = ((scale * queries * step) ** 2).sum(1, keepdims=True) / 12
            doubts[:, page] = np.minimum(variance, MOST_DEVIATIONS * np.sqrt(variance))
            stand_ins[page], is_sure[page] = values[page].mean(0), False
    first = live.argmax()
    estimates[:, first], doubts[:, first], is_sure[first] = logits[:, first], 0, True

    trusted = estimates - np.maximum(doubts - TRUSTED_DOUBT, 0)
    log_z = np.logaddexp.reduce(trusted, axis=1, keepdims=True)
    bound = math.log(search.level / max(live.sum(), LEAST_TOKENS)) if search.level else -np.inf
    fetched = is_sure | (live & (estimates + doubts - log_z >= bound).any(0))

    rows = np.where(fetched, logits, estimates)
    probs = np.stack([reference(row, config) for row, config in zip(rows, configs, strict=True)])
    weighed = np.where(fetched[:, None], values, stand_ins)
    return Found(probs[:, live] @ weighed[live], fetched)


def _coded(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """What a page's two-bit codes stand for, and the width of a cell in each channel."""
    lo = keys.min(0)
    step = (keys.max(0) - lo) / CELLS
    codes = np.minimum(CELLS - 1, np.floor((keys - lo) / np.where(step > 0, step, 1)))
    return lo + (codes + 0.5) * step, step
