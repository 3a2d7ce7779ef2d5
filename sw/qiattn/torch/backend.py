"""The ``torch`` backend: the closed form in floating point."""

import copy
from collections import Counter

import attrs
import numpy as np
import torch

from qiattn.backends.base import Backend, Counters, Result
from qiattn.backends.cache import Cache
from qiattn.config import Config
from qiattn.logits import row_blocks
from qiattn.search import PAGE, Search
from qiattn.torch.attention.call import Call
from qiattn.torch.attention.mask import Mask
from qiattn.torch.attention.pages import Pages
from qiattn.torch.attention.searching import search_step
from qiattn.torch.attention.softmax import qi_softmax_with_steps
from qiattn.torch.kernels.heads import Heads
from qiattn.torch.kernels.inputs import summary_size

_BLOCK_LOGITS = 1 << 18


class TorchBackend(Backend):
    """Binary16 in and out like every backend, with float32 arithmetic on the CPU between."""

    fixed_point = False

    def __init__(self) -> None:
        super().__init__()
        self._searching: Counter[str] = Counter()

    def open_cache(self, *, heads: int, width: int, capacity: int) -> Cache:
        self._check_open()
        return _TorchCache(self, self._searching, heads, width, capacity)

    def counters(self) -> Counters:
        return attrs.evolve(super().counters(), **self._searching)

    def _compute(self, rows: np.ndarray, config: Config) -> Result:
        result = Result.zeros(rows.shape)
        probs, steps = map(torch.from_numpy, result)
        for block in row_blocks(rows.shape, _BLOCK_LOGITS):
            # A copy, because torch will not share a read-only array.
            wide = torch.tensor(rows[block], dtype=torch.float32, device="cpu")
            probs[block], steps[block] = qi_softmax_with_steps(wide, config)
        return result


class _TorchCache(Cache):
    """In float32 on the CPU. It always searches, even where reading it all would be quicker."""

    def __init__(self, backend: Backend, counts: Counter[str], *sizes: int) -> None:
        super().__init__(backend, *sizes)
        self._pages, self._counts = Pages(), counts

    def close(self) -> None:
        with self._backend._exclusive():
            super().close()
            self._pages = Pages()

    def _append(self, keys: np.ndarray, values: np.ndarray) -> None:
        self._pages.append(torch.from_numpy(keys[None]), torch.from_numpy(values[None]))

    def _attend(
        self, queries: np.ndarray, configs: tuple[Config, ...], search: Search, scale: float
    ) -> np.ndarray:
        query, pages = torch.from_numpy(queries[None, :, None]), self._pages
        call = Call(query, query, query, Mask(), scale)
        heads = Heads.of(configs[0] if len(configs) == 1 else configs, query.shape)
        output, counts = search_step(call, pages, heads, search.level, self.length)
        self.fetched = counts.sum((0, 1)).numpy()
        fetched, widths = int(counts.sum()), pages.padded_widths
        screened = self.heads * ((self.length - 1) // PAGE) if search.level else 0
        self._counts.update(
            tokens_searched=self.heads * self.length,
            tokens_fetched=fetched,
            bytes_read=4 * (fetched * sum(widths) + screened * summary_size(*widths)),
        )
        return output[0, :, 0].contiguous().numpy()

    def _read_into(self, both: np.ndarray) -> None:
        both[0], both[1] = (each[0].numpy() for each in self._pages.tensors(0, self.length))

    def _empty(self, capacity: int) -> "_TorchCache":
        return _TorchCache(self._backend, self._counts, self.heads, self.width, capacity)

    def _copy_to(self, other: "_TorchCache") -> None:
        other._pages = copy.deepcopy(self._pages)

    def _crop(self, length: int) -> None:
        self._pages.crop(length)
