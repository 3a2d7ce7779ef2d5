"""A pretrained model with its tokenizer, as the commands use one."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from transformers import (
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoTokenizer,
)

from qiattn.errors import InputError, why_unreadable
from qiattn.placement import DEFAULT_PLACEMENT, Placement
from qiattn.progress import notice
from qiattn.torch.devices import checked_device, wait_for
from qiattn.torch.huggingface.interface import cache_argument

# Enough of the prompt for the tokenizer to tell how the first new token joins it.
_TOKENS_BEHIND = 8


class Continuation(NamedTuple):
    """Generated text, and how many tokens it has."""

    text: str
    tokens: int


class Sampling(NamedTuple):
    """How tokens are drawn. A ``top_k`` of 0 and a ``top_p`` of 1 leave none out."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int = 0


def is_encoder(config: Any) -> bool:
    """Whether every token sees every other, so that there is no next token to predict."""
    is_masked = type(config) in MODEL_FOR_MASKED_LM_MAPPING and not config.is_encoder_decoder
    is_decoder = any(getattr(config, name, False) for name in ("is_decoder", "causal"))
    return (is_masked and not is_decoder) or getattr(config, "is_causal", True) is False


class LanguageModel:
    """Loads a model by its name on the Hugging Face hub or from a folder.

    Args:
        may_be_encoder: take a text encoder too, without its head. Only ``eval`` can use one.
    """

    def __init__(
        self, name: str, placement: Placement = DEFAULT_PLACEMENT, *, may_be_encoder: bool = False
    ) -> None:
        self.name = name
        device = checked_device(placement.device)
        try:
            with notice(f"Loading {name}"):
                config = AutoConfig.from_pretrained(name, trust_remote_code=False)
                self.is_encoder = is_encoder(config)
                if self.is_encoder and not may_be_encoder:
                    raise ValueError("it is a text encoder, which only qiattn eval takes")
                self.model: Any = _weights(name, config, getattr(torch, placement.dtype))
                self.tokenizer: Any = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            # With no files, transformers makes one that has no vocabulary.
            if not self.tokenizer("a", add_special_tokens=False).input_ids:
                raise ValueError("it has no tokenizer")
        except (OSError, SafetensorError, ValueError) as error:
            reason = why_unreadable(name, error)
            raise InputError(f"cannot load the language model {name!r}: {reason}") from error
        self.model.to(device)  # loading straight onto it would need the accelerate package
        #: The most tokens that the model takes, if it says.
        self.context: int | None = getattr(
            config.get_text_config(), "max_position_embeddings", None
        )
        if self.is_encoder and self.context:  # RoBERTa keeps two of its positions for itself
            self.context = min(self.context, self.tokenizer.model_max_length)

    def token_ids(self, text: str) -> list[int]:
        """The ids of a text of any length."""
        return list(self.tokenizer(text, verbose=False).input_ids)

    def encode(self, text: str, *, room: int = 0, chat: bool = False) -> torch.Tensor:
        """The ``[1, tokens]`` ids of ``text``, which must leave ``room`` in the model's context.

        With ``chat``, the text is a user's message, and the ids end where the answer begins.
        """
        if chat and not self.tokenizer.chat_template:
            raise InputError(f"{self.name} has no chat template: leave out --chat")
        found = [] if chat else self.token_ids(text)
        if chat and text:
            found = self.tokenizer.apply_chat_template(
                [{"role": "user", "content": text}], add_generation_prompt=True, return_dict=False
            )
        if not found:
            raise InputError("the text is empty")
        if self.context is not None and len(found) + room > self.context:
            raise InputError(
                f"{len(found)} tokens of text and {room} new ones exceed the {self.context} "
                f"that {self.name} takes"
            )
        return torch.tensor([found], device=self.model.device)

    def generate(
        self,
        prompt: str,
        max_new_tokens: int,
        on_token: Callable[[], object] = lambda: None,
        *,
        on_text: Callable[[str], object] = str,
        chat: bool = False,
        sampling: Sampling | None = None,
    ) -> Continuation:
        """Continue ``prompt``, greedily unless there is ``sampling``.

        ``on_token`` is called as each token is chosen, and ``on_text`` with each new piece of text.
        """

        def report(_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            wait_for(scores.device)  # the caller may be timing each token
            on_token()
            return scores

        ids, stream = (
            self.encode(prompt, room=max_new_tokens, chat=chat),
            _Stream(self.tokenizer, on_text),
        )
        drawing = sampling._asdict() if sampling else {}
        if sampling:
            torch.manual_seed(drawing.pop("seed"))
        output = self.model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=max_new_tokens,
            do_sample=sampling is not None,
            num_beams=1,
            pad_token_id=self.tokenizer.eos_token_id,
            logits_processor=[report],
            streamer=stream,
            **drawing,
        )[0]
        return Continuation(stream.text, len(output) - ids.shape[1])


class _Stream:
    """Takes the prompt's ids and then each new one from ``generate``, and passes on the new text.

    transformers' own streamer decodes the new tokens alone, and so may lose their first space.
    """

    def __init__(self, tokenizer: Any, on_text: Callable[[str], object]) -> None:
        self._tokenizer, self._on_text = tokenizer, on_text
        self._ids: list[int] = []
        # Where the text that has been passed on ends, and where the piece before that began.
        self._done = self._earlier = 0
        self.text = ""

    def put(self, ids: torch.Tensor) -> None:
        is_prompt = not self._ids
        self._ids += ids.flatten().tolist()
        if is_prompt:
            self._done, self._earlier = len(self._ids), max(len(self._ids) - _TOKENS_BEHIND, 0)
        else:
            self._pass_on(is_last=False)

    def end(self) -> None:
        self._pass_on(is_last=True)

    def _pass_on(self, *, is_last: bool) -> None:
        old, whole = (
            self._tokenizer.decode(self._ids[self._earlier : stop], skip_special_tokens=True)
            for stop in (self._done, None)
        )
        # A character of several bytes may take several tokens.
        if (new := whole[len(old) :]) and (
            is_last or not new.endswith("\N{REPLACEMENT CHARACTER}")
        ):
            self._earlier, self._done = self._done, len(self._ids)
            self.text += new
            self._on_text(new)


def _weights(name: str, config: Any, dtype: torch.dtype) -> Any:
    """transformers would give a model the head that it lacks, with random weights."""
    if config.is_encoder_decoder:
        raise ValueError(f"{config.model_type} has an encoder and a decoder, and needs other input")
    kind: Any = AutoModel if is_encoder(config) else AutoModelForCausalLM
    model, loading = kind.from_pretrained(
        name, dtype=dtype, trust_remote_code=False, output_loading_info=True
    )
    # An encoder's pooler comes after the states that are compared.
    if missing := sorted(key for key in loading["missing_keys"] if not key.startswith("pooler.")):
        raise ValueError(f"it has no weights for {missing[0]}, so its predictions would be random")
    return model


def step(model: Any, ids: torch.Tensor, cache: Any = None) -> tuple[torch.Tensor, Any]:
    """Run ``[batch, tokens]`` ids after those in the cache. Gives the last logits and the cache."""
    name = cache_argument(model.__class__)
    output = model(ids, **{name: cache}, use_cache=True, logits_to_keep=1)
    return output.logits[:, -1:], output[name]
