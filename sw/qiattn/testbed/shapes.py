"""The sizes of a language model, without its weights."""

from typing import Any

import attrs

from qiattn.errors import InputError, why_unreadable


@attrs.frozen(kw_only=True)
class Shape:
    """All that a projection needs of a model."""

    name: str
    layers: int
    heads: int
    key_heads: int
    width: int
    parameters: float
    head_width: int = attrs.Factory(lambda self: self.width // self.heads, takes_self=True)

    def cached_numbers(self, tokens: Any) -> Any:
        """How many numbers the keys and values of this many tokens are, over all layers."""
        return 2 * self.layers * tokens * self.key_heads * self.head_width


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
            head_width=getattr(config, "head_dim", None) or config.hidden_size // heads,
        )
    except (OSError, ValueError, AttributeError) as error:
        reason = why_unreadable(name, error)
        raise InputError(
            f"{name!r} is not {', '.join(SHAPES)} or a language model's config: {reason}"
        ) from error
