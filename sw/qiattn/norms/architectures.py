"""Where each kind of model keeps its embeddings, and its query, key and value matrices."""

import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from qiattn.errors import InputError
from qiattn.norms.checkpoint import Checkpoint

MATRICES = ("q", "k", "v")


def _stacked(fused: np.ndarray, config: Any) -> list[np.ndarray]:
    """All the query heads, then the key heads, then the value heads."""
    heads = config.num_attention_heads
    shared = getattr(config, "num_key_value_heads", None) or heads
    by_head = fused.reshape(heads + 2 * shared, -1, fused.shape[1])
    return np.split(by_head, [heads, heads + shared])


def _stacked_columns(fused: np.ndarray, config: Any) -> list[np.ndarray]:
    return _stacked(fused.T, config)


def _interleaved(fused: np.ndarray, config: Any) -> list[np.ndarray]:
    """Each head's query, key and value in turn."""
    return list(fused.reshape(config.num_attention_heads, 3, -1, fused.shape[1]).swapaxes(0, 1))


class Architecture(NamedTuple):
    """The ends of tensors' names. ``projections`` has three, or one that ``split`` divides."""

    projections: tuple[str, ...]
    tokens: str
    positions: str | None = None
    first_position: int = 0
    split: Callable[[np.ndarray, Any], list[np.ndarray]] | None = None


_LLAMA = Architecture(tuple(f"self_attn.{m}_proj" for m in MATRICES), "embed_tokens")
_BERT = Architecture(
    tuple(f"attention.self.{m}" for m in ("query", "key", "value")),
    "word_embeddings",
    "position_embeddings",
)
_NEOX = Architecture(("attention.query_key_value",), "embed_in", split=_interleaved)
ARCHITECTURES = {
    **dict.fromkeys(("llama", "mistral", "mixtral", "qwen2", "qwen3", "phi"), _LLAMA),
    "phi3": Architecture(("self_attn.qkv_proj",), "embed_tokens", split=_stacked),
    "gpt2": Architecture(("attn.c_attn",), "wte", "wpe", split=_stacked_columns),
    "gpt_neox": _NEOX,
    "bert": _BERT,
    **dict.fromkeys(("roberta", "xlm-roberta"), _BERT._replace(first_position=2)),
    "distilbert": _BERT._replace(projections=tuple(f"attention.{m}_lin" for m in MATRICES)),
}


def architecture_of(checkpoint: Checkpoint) -> Architecture:
    """Refuses one that is not known, because a fused matrix's layout cannot be guessed."""
    if (kind := checkpoint.config.model_type) not in ARCHITECTURES:
        raise InputError(
            f"{checkpoint.name} has the unknown architecture {kind!r}: "
            f"known are {', '.join(ARCHITECTURES)}"
        )
    return ARCHITECTURES[kind]


def find(checkpoint: Checkpoint, ending: str) -> str:
    """The name of the one weight that ends so."""
    pattern = re.compile(rf"(.*\.)?{re.escape(ending)}\.weight")
    found = [name for name in checkpoint.names if pattern.fullmatch(name)]
    if len(found) != 1:
        raise InputError(f"{checkpoint.name} has {len(found)} tensors named {ending}.weight, not 1")
    return found[0]


def projections(checkpoint: Checkpoint) -> Iterator[tuple[int, str, np.ndarray]]:
    """Each layer's matrices, as outputs by inputs. Grouped keys and values are not repeated."""
    architecture, config = architecture_of(checkpoint), checkpoint.config
    for layer in range(config.num_hidden_layers):
        for place, ending in enumerate(architecture.projections):
            name = find(checkpoint, f"{layer}.{ending}")
            stored = checkpoint.tensor(name)
            try:
                parts = architecture.split(stored, config) if architecture.split else [stored]
                if stored.ndim != 2 or parts[0].shape[-1] != config.hidden_size:
                    raise ValueError
            except (IndexError, ValueError):
                raise InputError(
                    f"{name} of {checkpoint.name} has the shape {stored.shape}, which does not fit "
                    f"{config.num_attention_heads} heads and a width of {config.hidden_size}"
                ) from None
            for matrix, part in zip(MATRICES[place:], parts, strict=False):
                yield layer, matrix, part.reshape(-1, config.hidden_size)
