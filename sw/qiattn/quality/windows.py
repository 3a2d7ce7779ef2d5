"""Cutting a text into windows of tokens, and scoring them."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from qiattn.errors import InputError
from qiattn.files import read_text
from qiattn.quality.loss_scale import not_finite
from qiattn.texts import thinned
from qiattn.torch.huggingface.language_model import LanguageModel

_MAX_TEXT_BYTES = 32 << 20
_BATCH_TOKENS = 1024
# So few that the loss's own copy of their logits reuses its memory.
_LOSS_TOKENS = 32


def read_corpus(path: Path) -> str:
    """A text file's content."""
    text = read_text(path, _MAX_TEXT_BYTES)
    if not text.strip():
        raise InputError(f"{path} is empty")
    return text


def cut_windows(
    language_model: LanguageModel, text: str, context: int, most: int, least: int
) -> Tensor:
    """Up to ``most`` windows of ``context`` tokens, spread evenly, with no overlap."""
    if context > (longest := language_model.context or context):
        raise InputError(f"a context of {context} exceeds the {longest} of {language_model.name}")
    tokenizer = language_model.tokenizer
    # Models that were trained with a first token do badly without it.
    start = [each for each in tokenizer("").input_ids[:1] if each == tokenizer.bos_token_id]
    end = []
    if language_model.is_encoder:
        marks = tokenizer("").input_ids  # such as [CLS] and [SEP]
        start, end = marks[:1], marks[1:]
    text = thinned(text, most * context)
    ids = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
    width = max(context - len(start) - len(end), 1)
    if (available := len(ids) // width) < least:
        raise InputError(
            f"the text has {len(ids)} tokens, too few for {least} windows of {context}: "
            "give more text, or a smaller --context"
        )
    chosen = np.linspace(0, available, min(most, available), endpoint=False).astype(int)
    return torch.tensor(
        [start + ids[index * width : (index + 1) * width] + end for index in chosen]
    )


def batches(windows: Tensor) -> tuple[Tensor, ...]:
    """Short windows go through the model together."""
    return torch.split(windows, max(1, _BATCH_TOKENS // windows.shape[1]))


def losses(model: Any, batch: Tensor) -> Tensor:
    """Each window's mean negative log-likelihood."""
    batch = batch.to(model.device)
    logits = model(batch, use_cache=False).logits.float()
    # Rolling the labels, and not slicing the logits, saves a copy of the largest tensor.
    parts = (each.flatten(0, 1).split(_LOSS_TOKENS) for each in (logits, batch.roll(-1, 1)))
    each = torch.cat(list(map(partial(cross_entropy, reduction="none"), *parts)))
    means = each.view(batch.shape)[:, :-1].mean(1)
    if not means.isfinite().all():
        raise not_finite("losses", model.dtype)
    return means
