"""A layer's settings, as the table that kernels read."""

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from qiattn.config import Config, head_configs
from qiattn.torch.kernels.closed_form import Head

WEIGHT_COLUMN = Head._fields.index("weight")


class Heads:
    """Settings that all of a layer's heads share, or one for each head.

    The settings are data to a kernel, so a new one compiles nothing. Their table is copied to a
    device once and kept there, so a step uploads nothing.
    """

    def __init__(self, config: Config | Sequence[Config]) -> None:
        #: As it was given, for a backend.
        self.config = config
        self._rows = [_head(each) for each in ([config] if isinstance(config, Config) else config)]
        self.most_steps = max([row.steps for row in self._rows])
        self._tables: dict[tuple[torch.device, torch.dtype], Tensor] = {}

    @staticmethod
    def of(config: Config | Sequence[Config], shape: Sequence[int]) -> "Heads":
        """A caller's settings, checked against a tensor of ``[..., heads, queries, any]``."""
        checked = config if type(config) is Config else head_configs(config, shape)
        return Heads(checked) if torch.compiler.is_compiling() else _remembered(checked)

    def table(self, device: torch.device, dtype: torch.dtype = torch.float32) -> Tensor:
        """A :class:`Head` in each row."""
        table = self._tables.get((device, dtype))
        if table is None:
            rows = [list(row) for row in self._rows]
            if torch.compiler.is_compiling():
                return torch.tensor(rows, dtype=dtype, device=device)
            # A tensor made in inference mode could not be saved for a later backward pass.
            with torch.inference_mode(False):
                table = torch.tensor(rows, dtype=dtype, device=device)
            if type(table) is Tensor:  # a tracer's stand-in must not outlive the tracing
                self._tables[device, dtype] = table
        return table

    def __reduce__(self) -> tuple[type["Heads"], tuple[object]]:
        """Without the tables, whose devices another machine may lack."""
        return Heads, (self.config,)


_remembered = lru_cache(maxsize=4096)(Heads)


def _head(config: Config) -> Head:
    steps = config.signed_steps if config.weight else 0
    return Head(
        steps=abs(steps),
        direction=-1 if steps < 0 else 1,
        must_rise=int(config.order in ("optimal", "guarded")),
        guarded=int(config.order == "guarded"),
        relative=int(config.oracle == "relative"),
        threshold=float(config.threshold),
        weight=float(config.weight),
        budget=float(config.budget),
    )
