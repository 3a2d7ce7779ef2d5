"""The spectral and Frobenius norms of a model's weights, and of its input matrices."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.sparse.linalg import svds
from transformers import AutoTokenizer

from qiattn.errors import InputError
from qiattn.norms.architectures import architecture_of, find, projections
from qiattn.norms.checkpoint import Checkpoint
from qiattn.norms.prompts import Texts
from qiattn.texts import thinned

#: The matrix that holds a row for each token of the input.
INPUT = "input"
_SHORTEST, _LONGEST = 8, 2048
_PROSE_WINDOWS = 200
_MOST_QUESTIONS = 2000
# Embeddings held at once, in numbers: 256 MB.
_MOST_HELD = 1 << 26
_LARGEST_DENSE = 200


def norms(matrix: np.ndarray) -> dict[str, float]:
    """Of a large matrix, Lanczos finds the largest singular value without all the others."""
    frobenius = float(np.sqrt(np.einsum("ij,ij->", matrix, matrix, dtype=np.float64)))
    if not np.isfinite(frobenius):
        raise InputError("a matrix holds a NaN or an infinity")
    if min(matrix.shape) <= _LARGEST_DENSE or not frobenius:
        wide = (matrix if len(matrix) <= matrix.shape[1] else matrix.T).astype(np.float64)
        spectral = np.sqrt(np.linalg.eigvalsh(wide @ wide.T)[-1])
    else:
        start = np.random.default_rng(0).normal(size=min(matrix.shape)).astype(matrix.dtype)
        (spectral,) = svds(matrix, 1, v0=start, return_singular_vectors=False)
    return {"spectral": float(spectral), "frobenius": frobenius}


def measure(checkpoint: Checkpoint, texts: Texts) -> Iterator[dict[str, Any]]:
    """A sample for each input matrix, and for each weight matrix."""
    model = {"model": checkpoint.name, "width": checkpoint.config.hidden_size}
    for matrix in _inputs(checkpoint, texts):
        yield model | {"matrix": INPUT, "length": len(matrix)} | norms(matrix)
    for layer, name, matrix in projections(checkpoint):
        yield model | {"matrix": name, "layer": layer, "rows": len(matrix)} | norms(matrix)


def _inputs(checkpoint: Checkpoint, texts: Texts) -> Iterator[np.ndarray]:
    """Token embeddings, plus position embeddings where the model has a table of them."""
    architecture, config = architecture_of(checkpoint), checkpoint.config
    longest = min(config.max_position_embeddings - architecture.first_position, _LONGEST)
    positions = np.zeros((longest, 1), np.float32)
    if architecture.positions:
        used = architecture.first_position + np.arange(longest)
        positions = checkpoint.rows(find(checkpoint, architecture.positions), used)
    table = find(checkpoint, architecture.tokens)
    for group in _groups(
        _sequences(checkpoint.name, texts, longest), _MOST_HELD // config.hidden_size
    ):
        tokens = np.unique(np.concatenate(group))
        embeddings = checkpoint.rows(table, tokens)
        for ids in group:
            yield embeddings[np.searchsorted(tokens, ids)] + positions[: len(ids)]


def _groups(sequences: list[list[int]], most_tokens: int) -> Iterator[list[list[int]]]:
    group: list[list[int]] = []
    tokens: set[int] = set()
    for ids in sequences:
        group.append(ids)
        tokens.update(ids)
        if len(tokens) >= most_tokens:
            yield group
            group, tokens = [], set()
    if group:
        yield group


def _sequences(name: str, texts: Texts, longest: int) -> list[list[int]]:
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot load the tokenizer of {name!r}") from error
    questions = texts.questions[:: -(-len(texts.questions) // _MOST_QUESTIONS) or 1]
    sequences = [tokenizer(each, verbose=False).input_ids[:longest] for each in questions]
    if texts.prose.strip():
        prose = thinned(texts.prose, _LONGEST)
        ids = tokenizer(prose, add_special_tokens=False, verbose=False).input_ids
        longest, rng = min(longest, len(ids)), np.random.default_rng(0)
        for length in np.geomspace(min(_SHORTEST, longest), longest, _PROSE_WINDOWS).astype(int):
            start = rng.integers(len(ids) - length + 1)
            sequences.append(ids[start : start + length])
    if len(set(map(len, sequences))) < 3:
        raise InputError("the text gives fewer than three lengths of input, too few to fit a curve")
    return sequences
