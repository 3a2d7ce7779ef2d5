"""Reading single tensors from a Hugging Face checkpoint, without loading the model."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from transformers import AutoConfig
from transformers.utils.hub import cached_file

from qiattn.errors import InputError, why_unreadable
from qiattn.files import read_text

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_MAX_INDEX_BYTES = 64 << 20
# Rows read with one opening of a file. Pages that are read stay in memory until it is closed.
_ROWS_AT_ONCE = 1024


class Checkpoint:
    """A folder or a name on the hub. Only shards that hold a wanted tensor are downloaded."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._found: dict[str, Path | None] = {}
        with self._reading():
            self.config: Any = AutoConfig.from_pretrained(name, trust_remote_code=False)
            if index := self._find(_INDEX):
                self._files: dict[str, str] = json.loads(read_text(index, _MAX_INDEX_BYTES))[
                    "weight_map"
                ]
            elif single := self._find(_SINGLE):
                with safe_open(single, "pt") as file:
                    self._files = dict.fromkeys(file.keys(), _SINGLE)
            else:
                raise ValueError(f"it has no {_SINGLE}: save it again with save_pretrained")

    @property
    def names(self) -> list[str]:
        """Of every tensor."""
        return list(self._files)

    def tensor(self, name: str) -> np.ndarray:
        """One tensor, in float32."""
        with self._opened(name) as file:
            return self._plain(name, file.get_tensor(name))

    def rows(self, name: str, indices: np.ndarray) -> np.ndarray:
        """Rows of a table that may be too large to hold, in float32."""
        parts = []
        for start in range(0, len(indices), _ROWS_AT_ONCE):
            with self._opened(name) as file:
                table = file.get_slice(name)
                if indices.max() >= (height := table.get_shape()[0]):
                    raise ValueError(f"{name} has {height} rows, and row {indices.max()} is wanted")
                wanted = indices[start : start + _ROWS_AT_ONCE].tolist()
                parts += [self._plain(name, table[row : row + 1]) for row in wanted]
        return np.concatenate(parts)

    def _plain(self, name: str, tensor: Any) -> np.ndarray:
        if not tensor.is_floating_point() or tensor.element_size() < 2:
            raise ValueError(f"{name} is quantised ({tensor.dtype}): use the original weights")
        return np.array(tensor.float().numpy())

    @contextmanager
    def _opened(self, name: str) -> Iterator[Any]:
        with self._reading():
            if not (path := self._find(self._files[name])):
                raise ValueError(f"{self._files[name]} is missing")
            with safe_open(path, "pt") as file:
                yield file

    def _find(self, file: str) -> Path | None:
        if file not in self._found:
            found = cached_file(self.name, file, _raise_exceptions_for_missing_entries=False)
            self._found[file] = Path(found) if found else None
        return self._found[file]

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (KeyError, OSError, SafetensorError, ValueError) as error:
            reason = why_unreadable(self.name, error)
            raise InputError(f"cannot read the model {self.name!r}: {reason}") from error
