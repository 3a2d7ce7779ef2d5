"""What a projection assumes: a model's shape, a host, and a link to the board."""

import bisect
import json
from pathlib import Path
from typing import Any

import attrs

from qiattn.errors import InputError, why_unreadable
from qiattn.files import read_text

_MAX_FILE_BYTES = 16 << 20
#: Binary16, there and back.
BYTES_PER_LOGIT = 4
#: What the board's 16-bit DDR sustains: three quarters of its peak.
DDR_MB_S = 1575.0
#: The memory bandwidth of the paper's RTX 3080.
HOST_GB_S = 760.0
#: The least that `benchmarks/packing.py` accepts.
PACKING_LOGITS_PER_S = 200e6


@attrs.frozen(kw_only=True)
class Shape:
    """All that a projection needs of a model."""

    name: str
    layers: int
    heads: int
    key_heads: int
    width: int
    parameters: float

    def cached_numbers(self, tokens: int) -> int:
        """How many numbers the keys and values of this many tokens are, over all layers."""
        return 2 * self.layers * tokens * self.width * self.key_heads // self.heads

    def host_s(self, context: int) -> float:
        """A decode step that is bound by reading binary16 weights and the cache, once each."""
        return 2 * (self.parameters + self.cached_numbers(context)) / (1e9 * HOST_GB_S)


SHAPES = {
    name: Shape(name=name, layers=layers, heads=32, key_heads=shared, width=width, parameters=size)
    for name, layers, shared, width, size in (
        ("tinyllama", 22, 4, 2048, 1.1e9),
        ("phi-3-mini", 32, 32, 3072, 3.8e9),
        ("llama-2-7b", 32, 32, 4096, 6.7e9),
    )
}


def load_shape(name: str) -> Shape:
    """A preset, or the config of a Hugging Face name, a folder or a file. No weights are read."""
    if name.lower() in SHAPES:
        return SHAPES[name.lower()]
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    try:
        config: Any = AutoConfig.from_pretrained(name, trust_remote_code=False).get_text_config()
        with torch.device("meta"):
            parameters = AutoModelForCausalLM.from_config(config).num_parameters()
        heads = config.num_attention_heads
        return Shape(
            name=name,
            layers=config.num_hidden_layers,
            heads=heads,
            key_heads=getattr(config, "num_key_value_heads", None) or heads,
            width=config.hidden_size,
            parameters=parameters,
        )
    except (OSError, ValueError, AttributeError) as error:
        reason = why_unreadable(name, error)
        raise InputError(
            f"{name!r} is not {', '.join(SHAPES)} or a language model's config: {reason}"
        ) from error


@attrs.frozen(kw_only=True)
class Link:
    """Between the host and the board.

    Attributes:
        mb_s: both directions together, or None for no limit.
        round_trip_s: added to each layer's call.
        is_whole_call: the figures were measured around whole calls, so they include the packing,
            and the core's time when it is idle.
    """

    name: str
    mb_s: float | None
    round_trip_s: float
    is_whole_call: bool = False

    @classmethod
    def measured(cls, name: str, timings: list[dict[str, Any]], logits: int) -> "Link":
        """The line through the two timed calls that are either side of this size, or nearest it."""
        points = sorted((each["rows"] * each["length"], each["median_s"]) for each in timings)
        after = min(max(bisect.bisect(points, (logits,)), 1), len(points) - 1)
        (few, least_s), (many, most_s) = points[after - 1], points[after]
        if not (logit_s := (most_s - least_s) / (many - few)) > 0:
            raise ValueError("a larger call is no slower than a smaller one")
        mb_s, round_trip_s = BYTES_PER_LOGIT / logit_s / 1e6, least_s - few * logit_s
        return cls(name=name, mb_s=mb_s, round_trip_s=round_trip_s, is_whole_call=True)

    def seconds(self, logits: int) -> float:
        """For one layer's call."""
        return self.round_trip_s + (BYTES_PER_LOGIT * logits / self.mb_s / 1e6 if self.mb_s else 0)


LINKS = {
    "board": Link(name="board", mb_s=None, round_trip_s=0),
    # A Zynq-7000's processor, and not the cable, sets this rate: so the directions share it.
    "ethernet": Link(name="ethernet", mb_s=62, round_trip_s=300e-6),
}


def load_link(name: str, logits: int) -> Link:
    """A preset, or from a file of ``qiattn doctor --json``, for calls of this size."""
    if name.lower() in LINKS:
        return LINKS[name.lower()]
    if not Path(name).is_file():
        raise InputError(f"the link {name!r} is no file, and not {' or '.join(LINKS)}")
    text = read_text(Path(name), _MAX_FILE_BYTES)
    try:
        report = json.loads(text)
        is_simulated = report["simulated"]
        link = Link.measured(Path(name).name, report["timings"], logits)
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise InputError(f"{name} is not a report of qiattn doctor --json: {error!r}") from error
    if is_simulated:
        raise InputError(f"{name} times a simulator, which says nothing of a board")
    return link
