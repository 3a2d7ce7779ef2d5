"""Switches a Hugging Face model's attention to QI-Attn, and back."""

import copy
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import attrs
from torch import Tensor, nn

from qiattn.backends import Backend, open_backend
from qiattn.config import Config, check_config
from qiattn.errors import InputError
from qiattn.torch.attention import Softmax, attend
from qiattn.torch.offload import offloaded_softmax
from qiattn.torch.softmax import qi_softmax

# transformers takes seconds to import and qi_softmax does not need it, so functions import it.
if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

_IMPLEMENTATION = "qiattn"
# Attention is told only which module called it, so every module of a model carries its switch.
_SWITCH = "_qiattn_switch"


@attrs.frozen(kw_only=True, eq=False)
class _Switch:
    """One model's softmax, and what :func:`disable` has to undo."""

    softmax: Softmax
    owned_backend: Backend | None
    previous: list[tuple["PreTrainedConfig", str | None]]


def enable(
    model: "PreTrainedModel", config: Config = Config(), backend: str | Backend = "torch"
) -> None:
    """Run all of ``model``'s attention through QI-Attn, replacing any earlier setting.

    Args:
        model: a transformers model that uses the attention interface.
        config: the operator's settings.
        backend: ``"torch"`` computes where the tensors are, with gradients. Any other name is
            opened here and closed by :func:`disable`. An open backend stays the caller's to close.
    """
    check_config(config)
    _check_model(model)
    softmax, owned_backend = _choose_softmax(config, backend)
    disable(model)
    _register()
    previous = [(each, each._attn_implementation) for each in _unshare_configs(model)]
    switch = _Switch(softmax=softmax, owned_backend=owned_backend, previous=previous)
    for module in model.modules():
        setattr(module, _SWITCH, switch)
    model.set_attn_implementation(_IMPLEMENTATION)
    # transformers only warns about a part that it cannot switch.
    unswitched = [
        type(part).__name__
        for part in _submodels(model)
        if part.config._attn_implementation != _IMPLEMENTATION
    ]
    if unswitched:
        disable(model)
        raise _not_routed(unswitched[0])


def disable(model: nn.Module) -> None:
    """Give ``model`` back the attention it had before :func:`enable`. Harmless if not enabled."""
    switches = {vars(module).pop(_SWITCH, None) for module in model.modules()}
    for switch in switches - {None}:
        for model_config, implementation in switch.previous:
            # A dict leaves the sub-configurations, which have entries of their own, alone.
            model_config._attn_implementation = {"": implementation}
        if switch.owned_backend is not None:
            switch.owned_backend.close()


@contextmanager
def enabled(model: "PreTrainedModel", config: Config, backend: str | Backend) -> Iterator[None]:
    """:func:`enable` for the length of a ``with`` block."""
    enable(model, config, backend)
    try:
        yield
    finally:
        disable(model)


def _choose_softmax(config: Config, backend: str | Backend) -> tuple[Softmax, Backend | None]:
    if isinstance(backend, Backend):
        return partial(offloaded_softmax, config=config, backend=backend), None
    if backend == "torch":
        return partial(qi_softmax, config=config), None
    opened = open_backend(backend)
    return partial(offloaded_softmax, config=config, backend=opened), opened


def _register() -> None:
    from transformers.masking_utils import AttentionMaskInterface, eager_mask
    from transformers.modeling_utils import AttentionInterface

    AttentionInterface.register(_IMPLEMENTATION, _attention)
    # Without a mask function of the same name, attention would get no mask at all.
    AttentionMaskInterface.register(_IMPLEMENTATION, eager_mask)


def _attention(module: nn.Module, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    switch = getattr(module, _SWITCH, None)
    if switch is None:
        raise InputError(
            f"this {type(module).__name__} has the configuration of an enabled model but was "
            "not enabled itself: call qiattn.torch.enable on its model"
        )
    return attend(switch.softmax, module, *args, **kwargs)


def _check_model(model: object) -> None:
    from transformers import PreTrainedModel

    if not isinstance(model, PreTrainedModel):
        raise InputError(
            f"enable takes a transformers model, not {type(model).__name__}: "
            "in a model of your own, call qi_softmax"
        )
    sources = {sys.modules.get(type(module).__module__) for module in model.modules()}
    if not any(hasattr(source, "ALL_ATTENTION_FUNCTIONS") for source in sources):
        raise _not_routed(type(model).__name__)


def _not_routed(name: str) -> InputError:
    return InputError(f"{name} does not use transformers' attention interface, which qiattn needs")


def _submodels(model: nn.Module) -> list["PreTrainedModel"]:
    from transformers import PreTrainedModel

    return [module for module in model.modules() if isinstance(module, PreTrainedModel)]


def _unshare_configs(model: nn.Module) -> list["PreTrainedConfig"]:
    """Give ``model`` its own copy of each configuration that it holds, and return the copies.

    The choice of attention lives there, and models built from one configuration share the object.
    """
    from transformers import PreTrainedConfig

    copies: dict[int, Any] = {}
    for module in model.modules():
        for name, value in list(vars(module).items()):
            if isinstance(value, PreTrainedConfig):
                setattr(module, name, copy.deepcopy(value, copies))
    return [each for each in copies.values() if isinstance(each, PreTrainedConfig)]
