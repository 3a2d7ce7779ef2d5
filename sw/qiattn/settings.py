"""A :class:`Config` as the integers that the fixed-point operator works from."""

import enum
import math
from typing import NamedTuple

from qiattn.config import Config
from qiattn.errors import InputError
from qiattn.formats import LIMIT_FRAC, MIN_THRESHOLD, U_ONE, WEIGHT_FRAC


class StopRule(enum.IntEnum):
    """What may end a row's steps early."""

    NEVER = 0
    OPTIMAL = 1
    GUARDED = 2


class Settings(NamedTuple):
    """The fields of the same names in :data:`qiattn.tile.HEADER`, which describes them."""

    steps: int
    reverse: int
    rule: int
    relative: int
    root: int
    weight: int
    spread: int
    limit: int


def stop_rule(config: Config) -> StopRule:
    """The rule that a configuration's order stands for."""
    return StopRule.__members__.get(config.order.upper(), StopRule.NEVER)


def quantise(config: Config) -> Settings:
    """Round a configuration to the core's formats."""
    weight = round(config.weight * (1 << WEIGHT_FRAC))
    rule = stop_rule(config)
    steps = config.signed_steps if weight else 0
    if rule is StopRule.GUARDED:
        steps -= steps % 2
    if steps and config.threshold < MIN_THRESHOLD:
        raise InputError(
            f"threshold must be at least {MIN_THRESHOLD:g} in fixed point, not {config.threshold:g}"
        )
    # No step can move more than all of the mass, so a limit near 2 is no limit.
    limit = round(config.budget / config.weight * (1 << LIMIT_FRAC)) if weight else 0
    return Settings(
        steps=abs(steps),
        reverse=int(steps < 0),
        rule=rule,
        relative=int(config.oracle == "relative"),
        root=round(math.sqrt(max(config.threshold, MIN_THRESHOLD)) * U_ONE),
        weight=weight,
        spread=round(math.sqrt(weight * ((1 << WEIGHT_FRAC) - weight))),
        limit=min(limit, (2 << LIMIT_FRAC) - 1),
    )
