"""A step's queries and settings in the engine's formats, and its outputs back in floating point."""

import math
from functools import lru_cache

import numpy as np

from qiattn.config import Config
from qiattn.engine import formats as f
from qiattn.engine import tiles
from qiattn.formats import MIN_THRESHOLD
from qiattn.search import LEAST_TOKENS, Search
from qiattn.settings import quantise

# A query whose logits saturate is divided by this, and tried again.
_SHRINK = 8


def fetch_gap(search: Search, tokens: int) -> int:
    """The header's field."""
    octaves = math.log2(max(tokens, LEAST_TOKENS)) - math.log2(search.level or 1)
    most = (1 << f.FETCH_GAP_BITS - 1) - 1
    gap = min(max(round(f.OCTAVE * octaves), -most), most)
    return tiles.unsigned(gap, tiles.HEADER["fetch_gap"])


class Queries:
    """The query heads of one step.

    Args:
        queries: ``[heads, group, width]``.
        scale: of the logits.
        operators: ``[heads, group, 2]``, from :func:`operator_settings`.
        newest_keys: ``[heads, width]``. Logits are counted from these keys', since only their
            differences matter, and some models' are all huge.
        key_tops, value_tops: each head's top exponents.
    """

    def __init__(
        self,
        queries: np.ndarray,
        scale: float,
        operators: np.ndarray,
        newest_keys: np.ndarray,
        key_tops: np.ndarray,
        value_tops: np.ndarray,
    ) -> None:
        self.group = queries.shape[1]
        key_units, self._value_units = (
            2.0 ** (tops[:, None, None] - f.TOP_BIAS) for tops in (key_tops, value_tops)
        )
        self._newest_keys = newest_keys[:, None] / key_units
        self._queries = queries * (key_units * scale / math.log(2))
        # One unit of a key would move a larger query's logits by half an octave, so the row is
        # decided by its largest logit either way.
        self._queries /= np.maximum(np.abs(self._queries).max(-1, keepdims=True) / f.LARGEST, 1)
        tops = _in_high_word("key_top", key_tops) | _in_high_word("value_top", value_tops)
        self._settings = operators.copy()
        self._settings[..., 1] |= tops[:, None]

    def packed(self) -> bytes:
        """The query heads of a request."""
        halves, settings = self._queries.astype("<f2"), self._settings.copy()
        biases = np.rint(-f.OCTAVE * (halves * self._newest_keys).sum(-1))
        settings[..., 1] |= _in_high_word("bias", biases)
        return np.concatenate([settings.view("<f2"), halves], -1).tobytes()

    def shrink(self, saturated: np.ndarray) -> None:
        """Scale down the queries whose logits saturated. Their largest still leads by far."""
        self._queries[saturated.reshape(-1, self.group) != 0] /= _SHRINK

    def outputs(self, channels: np.ndarray, totals: np.ndarray) -> np.ndarray:
        """Float32 ``[heads, group, width]``, from a reply's output heads."""
        normalised = channels * ((1 << f.WEIGHT_FRAC) / totals)[:, None]
        outputs = normalised.reshape(self._queries.shape) * self._value_units
        return np.asarray(outputs, np.float32)


@lru_cache(maxsize=1024)
def operator_settings(configs: tuple[Config, ...]) -> np.ndarray:
    """The part of each query head's settings that is its config's, as two 64-bit words."""
    beats = []
    for config in configs:
        fields = {name: int(n) for name, n in quantise(config)._asdict().items() if name != "root"}
        mark_gap = round(-f.OCTAVE * math.log2(max(config.threshold, MIN_THRESHOLD)))
        beats.append(tiles.beat(tiles.SETTINGS, mark_gap=mark_gap, **fields))
    return np.frombuffer(b"".join(beats), "<i8").reshape(-1, 2)


def _in_high_word(name: str, values: np.ndarray) -> np.ndarray:
    """A field of the settings, in two's complement and in its place."""
    field = tiles.SETTINGS[name]
    return (values.astype(np.int64) & (1 << field.width) - 1) << field.offset - 64
