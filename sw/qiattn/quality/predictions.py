"""A model's next-token distributions, without all of a long window's logits in memory."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from qiattn.errors import InputError

# Logits in a block: 64 MiB. Smaller ones would be slow, as each costs a pass of one token.
_BLOCK_LOGITS = 1 << 24


class Predictions:
    """What a model, with the attention that it has now, predicts for each window's last tokens.

    It keeps the input of the model's output layer, which is far smaller than the logits.

    Args:
        model: a causal language model.
        batch: ``[windows, tokens]`` ids, on the model's device.
        scored: how many tokens at the end of each window are predicted.
    """

    def __init__(self, model: Any, batch: Tensor, scored: int) -> None:
        self._model, self._any_token = model, batch[:1, :1]
        kept: list[Tensor] = []

        def keep(_layer: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
            kept.append(inputs[0][:, -scored:].flatten(0, 1).clone())
            return inputs[0][:, -1:]

        if (layer := model.get_output_embeddings()) is not None:
            with layer.register_forward_pre_hook(keep):
                model(batch[:, :-1], use_cache=False)
        if len(kept) != 1:
            raise InputError(f"{type(model).__name__}'s logits do not come from one output layer")
        self._states = kept[0]

    def blocks(self) -> Iterator[Tensor]:
        """Float32 ``[some tokens, vocabulary]`` log-probabilities, one window after another."""
        vocabulary = len(self._model.get_output_embeddings().weight)
        return map(self._log_probs, self._states.split(max(_BLOCK_LOGITS // vocabulary, 1)))

    def _log_probs(self, states: Tensor) -> Tensor:
        # Some models scale or cap their logits after the output layer. So the whole model runs,
        # on one token, and that layer's input is swapped for the states.
        layer = self._model.get_output_embeddings()
        with layer.register_forward_pre_hook(lambda *_: states[None]):
            logits: Tensor = self._model(self._any_token, use_cache=False).logits[0]
        return logits.log_softmax(-1, dtype=torch.float32)


def loaded_as(model: Any, dtype: torch.dtype) -> Any:
    """A copy in another type. ``model.to`` would also round the rotary frequencies."""
    twin = type(model).from_pretrained(
        None, config=copy.deepcopy(model.config), state_dict=model.state_dict(), dtype=dtype
    )
    return twin.to(model.device)
