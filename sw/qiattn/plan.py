"""A plan: settings for every attention head of one model, as `qiattn calibrate` writes them."""

import json
import os
from pathlib import Path
from typing import Any

import attrs

from qiattn.config import Config
from qiattn.errors import InputError
from qiattn.files import read_text, write_text

FORMAT, VERSION = "qiattn-plan", 1
_MAX_BYTES = 16 << 20
_is_text = attrs.validators.instance_of(str)


@attrs.frozen(kw_only=True)
class Plan:
    """What :func:`qiattn.torch.enable` takes in place of one :class:`Config`.

    Attributes:
        model: the name of the model that it was made for, for messages.
        fingerprint: of that model's attention weights. It does not depend on their type.
        layers: for each attention module, by name, one configuration for each head.
        calibration: how it was made, and how it did. For people only.
    """

    model: str = attrs.field(validator=_is_text)
    fingerprint: str = attrs.field(validator=_is_text)
    layers: dict[str, tuple[Config, ...]]
    calibration: dict[str, Any] = attrs.field(factory=dict)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it as JSON. A head lists only the settings that are not version 1's defaults."""
        layers = {name: list(map(_changes, heads)) for name, heads in self.layers.items()}
        stored = {"format": FORMAT, "version": VERSION, **attrs.asdict(self), "layers": layers}
        write_text(Path(path), json.dumps(stored) + "\n")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Plan":
        """Read what :meth:`save` wrote."""
        text = read_text(Path(path), _MAX_BYTES)
        try:
            stored = json.loads(text)
            if stored.pop("format") != FORMAT:
                raise ValueError(f"its format is not {FORMAT}")
            if (version := stored.pop("version")) != VERSION:
                raise ValueError(f"it is version {version}, and this qiattn reads {VERSION}")
            layers = {
                name: tuple(Config(**_STORED_DEFAULTS | head) for head in heads)
                for name, heads in stored.pop("layers").items()
            }
            return cls(layers=layers, **stored)
        except KeyError as error:
            raise InputError(f"{path} is not a plan: it has no {error}") from error
        except (AttributeError, TypeError, ValueError, RecursionError) as error:
            raise InputError(f"{path} is not a usable plan: {error}") from error


# Fixed here, so that a stored plan means the same if Config's defaults ever change.
_STORED_DEFAULTS: dict[str, Any] = {
    "iterations": 0,
    "threshold": 0.3,
    "weight": 0.7,
    "order": "fixed",
    "budget": 1 / 32,
    "oracle": "absolute",
    "seed": 0,
}


def _changes(config: Config) -> dict[str, Any]:
    return {k: value for k, value in attrs.asdict(config).items() if value != _STORED_DEFAULTS[k]}
