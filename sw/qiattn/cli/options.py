"""Options that several commands share."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import attrs
import click

from qiattn.config import ORACLES, ORDERS, Config

_SETTINGS: dict[str, tuple[Any, str]] = {
    "iterations": (int, "Amplification steps, 0 to 127. 0 is plain softmax."),
    "threshold": (float, "Probability from which a token is marked."),
    "weight": (float, "Share of the amplified distribution in the output."),
    "order": (click.Choice(ORDERS), "Which steps run. The paper's setting is fixed."),
    "budget": (float, "Most probability that the guarded order may move."),
    "oracle": (click.Choice(ORACLES), "Relative scales the threshold by the row's largest."),
    "seed": (int, "Seed of the shuffled order."),
}

json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")


def config_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add an option for each setting, and pass them to the command as one ``config``."""

    @wraps(command)
    def with_config(**options: Any) -> None:
        settings = {name: options.pop(name) for name in _SETTINGS}
        command(config=Config(**settings), **options)

    decorated: Callable[..., None] = with_config
    for field in reversed(attrs.fields(Config)):
        kind, text = _SETTINGS[field.name]
        option = click.option(f"--{field.name}", type=kind, default=field.default, help=text)
        decorated = option(decorated)
    return decorated
