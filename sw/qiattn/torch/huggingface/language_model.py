"""A pretrained causal language model with its tokenizer, as the commands use one."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from transformers import AutoModelForCausalLM, AutoTokenizer

from qiattn.errors import InputError, why_unreadable
from qiattn.placement import DEFAULT_PLACEMENT, Placement
from qiattn.progress import notice
from qiattn.torch.devices import checked_device, wait_for
from qiattn.torch.huggingface.interface import cache_argument


class Continuation(NamedTuple):
    """Generated text, and how many tokens it has."""

    text: str
    tokens: int


class LanguageModel:
    """Loads a model by its name on the Hugging Face hub or from a folder."""

    def __init__(self, name: str, placement: Placement = DEFAULT_PLACEMENT) -> None:
        self.name = name
        device = checked_device(placement.device)
        try:
            with notice(f"Loading {name}"):
                self.model: Any = AutoModelForCausalLM.from_pretrained(
                    name, dtype=getattr(torch, placement.dtype), trust_remote_code=False
                )
                self.tokenizer: Any = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            # With no files, transformers makes one that has no vocabulary.
            if not self.tokenizer("a", add_special_tokens=False).input_ids:
                raise ValueError("it has no tokenizer")
        except (OSError, SafetensorError, ValueError) as error:
            reason = why_unreadable(name, error)
            raise InputError(f"cannot load the language model {name!r}: {reason}") from error
        self.model.to(device)  # loading straight onto it would need the accelerate package
        #: The most tokens that the model takes, if it says.
        self.context: int | None = getattr(self.model.config, "max_position_embeddings", None)

    def token_ids(self, text: str) -> list[int]:
        """The ids of a text of any length."""
        return list(self.tokenizer(text, verbose=False).input_ids)

    def encode(self, text: str, *, room: int = 0) -> torch.Tensor:
        """The ``[1, tokens]`` ids of ``text``, which must leave ``room`` in the model's context."""
        ids = torch.tensor([self.token_ids(text)], device=self.model.device)
        tokens = ids.shape[1]
        if tokens == 0:
            raise InputError("the text is empty")
        if self.context is not None and tokens + room > self.context:
            raise InputError(
                f"{tokens} tokens of text and {room} new ones exceed the {self.context} "
                f"that {self.name} takes"
            )
        return ids

    def generate(
        self, prompt: str, max_new_tokens: int, on_token: Callable[[], object] = lambda: None
    ) -> Continuation:
        """Continue ``prompt`` greedily, calling ``on_token`` as each token is chosen."""

        def report(_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            wait_for(scores.device)  # the caller may be timing each token
            on_token()
            return scores

        ids = self.encode(prompt, room=max_new_tokens)
        output = self.model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=max_new_tokens,
            do_sample=False,
            num_beams=1,
            pad_token_id=self.tokenizer.eos_token_id,
            logits_processor=[report],
        )[0]
        # Decoded on its own, the first new token may lose the space in front of it.
        whole, start = self.tokenizer.batch_decode([output, ids[0]], skip_special_tokens=True)
        return Continuation(whole[len(start) :], len(output) - ids.shape[1])


def step(model: Any, ids: torch.Tensor, cache: Any = None) -> tuple[torch.Tensor, Any]:
    """Run ``[batch, tokens]`` ids after those in the cache. Gives the last logits and the cache."""
    name = cache_argument(model.__class__)
    output = model(ids, **{name: cache}, use_cache=True, logits_to_keep=1)
    return output.logits[:, -1:], output[name]
