"""The operator's settings."""

from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any, Literal, get_args

import attrs
import numpy as np

from qiattn.errors import InputError

Order = Literal["fixed", "reversed", "shuffled", "optimal", "guarded"]
Oracle = Literal["absolute", "relative"]

ORDERS: tuple[Order, ...] = get_args(Order)
ORACLES: tuple[Oracle, ...] = get_args(Oracle)
MAX_ITERATIONS = 127


@attrs.frozen(kw_only=True, cache_hash=True)  # every call looks its settings up in a cache
class Config:
    """Settings of the operator, which docs/operator.md defines.

    Attributes:
        iterations: amplification steps, 0 to 127; an upper limit for ``optimal`` and ``guarded``.
        threshold: the probability from which a position is marked, in (0, 1].
        weight: the share of the amplified distribution in the output, in [0, 1].
        order: which steps run.
        budget: the most probability that ``guarded`` may move onto the marked set, in [0, 1].
        oracle: whether ``threshold`` is absolute, or relative to the row's largest probability.
        seed: picks the reversed steps of ``shuffled``.
    """

    iterations: int = 5
    threshold: float = 0.3
    weight: float = 0.7
    order: Order = "guarded"
    budget: float = 1 / 32
    oracle: Oracle = "absolute"
    seed: int = 0

    def __attrs_post_init__(self) -> None:
        self._require(
            "iterations",
            _is(self.iterations, Integral) and 0 <= self.iterations <= MAX_ITERATIONS,
            f"an integer from 0 to {MAX_ITERATIONS}",
        )
        self._require(
            "threshold",
            _is(self.threshold, Real) and 0 < self.threshold <= 1,
            "a number above 0 and at most 1",
        )
        for name, share in (("weight", self.weight), ("budget", self.budget)):
            self._require(name, _is(share, Real) and 0 <= share <= 1, "a number from 0 to 1")
        self._require("order", self.order in ORDERS, f"one of {', '.join(ORDERS)}")
        self._require("oracle", self.oracle in ORACLES, f"one of {', '.join(ORACLES)}")
        self._require("seed", _is(self.seed, Integral) and self.seed >= 0, "an integer, 0 or more")
        # Narrow numpy scalars would overflow in later arithmetic, and do not serialise.
        for name, value in attrs.asdict(self).items():
            if isinstance(value, np.generic):
                object.__setattr__(self, name, value.item())

    @classmethod
    def paper(cls, **changes: Any) -> "Config":
        """The paper's setting: the defaults with ``order="fixed"``."""
        return attrs.evolve(cls(order="fixed"), **changes)

    def schedule(self) -> list[bool]:
        """For each of the ``iterations`` steps, whether it is reversed (diffusion, then oracle).

        ``optimal`` and ``guarded`` run a prefix of their schedule, chosen row by row.
        """
        if self.order == "shuffled":
            draws = np.random.default_rng(self.seed).integers(0, 2, self.iterations)
            return [bool(draw) for draw in draws]
        return [self.order == "reversed"] * self.iterations

    @property
    def signed_steps(self) -> int:
        """Fixed steps minus reversed steps. The two cancel, so this stands for the schedule."""
        return self.iterations - 2 * sum(self.schedule())

    def _require(self, name: str, valid: bool, expected: str) -> None:
        if not valid:
            raise InputError(f"{name} must be {expected}, not {getattr(self, name)!r}")


def check_config(config: object) -> None:
    """Refuse anything but a :class:`Config`, such as a dict of settings or a ``dim``."""
    if not isinstance(config, Config):
        raise InputError(f"config must be a qiattn.Config, not {type(config).__name__}")


def head_configs(config: Config | Sequence[Config], shape: Sequence[int]) -> tuple[Config, ...]:
    """The settings of each head of ``[..., heads, queries, keys]``, or the one that all share."""
    if isinstance(config, Config):
        return (config,)
    configs = tuple(config) if isinstance(config, Sequence) else (config,)
    for each in configs:
        check_config(each)
    if len(shape) < 3:
        raise InputError(
            "a config for each head needs logits of [..., heads, queries, keys],"
            f" not of shape {tuple(shape)}"
        )
    if len(configs) != shape[-3]:
        raise InputError(f"there are {len(configs)} configs for {shape[-3]} heads")
    return configs


def _is(value: object, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)
