"""Switches a Hugging Face model's attention to QI-Attn, and back."""

import copy
import hashlib
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import attrs
from torch import Tensor, nn

from qiattn.backends import Backend, open_backend
from qiattn.config import Config, check_config
from qiattn.errors import InputError
from qiattn.plan import Plan
from qiattn.torch.attention import Softmax
from qiattn.torch.interface import attend
from qiattn.torch.masks import blockwise_mask

# transformers takes seconds to import and qi_softmax does not need it, so functions import it.
if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

_LEAN, _EAGER = "qiattn", "qiattn_whole_masks"
# Attention is told only which module called it, so every module of a model carries its switch.
_SWITCH = "_qiattn_switch"


#: Gives the softmax of the attention module of this name.
Chooser = Callable[[str], Softmax]


@attrs.frozen(kw_only=True, eq=False)
class _Switch:
    """One model's softmaxes, and what :func:`disable` has to undo."""

    choose: Chooser
    needs_weights: bool
    owned_backend: Backend | None
    previous: list[tuple["PreTrainedConfig", str | None]]


def enable(
    model: "PreTrainedModel", config: Config | Plan = Config(), backend: str | Backend = "torch"
) -> None:
    """Run all of ``model``'s attention through QI-Attn, replacing any earlier setting.

    Args:
        model: a transformers model that uses the attention interface.
        config: the operator's settings, or a plan that was made for this model.
        backend: ``"torch"`` computes where the tensors are, with gradients. Any other name is
            opened here and closed by :func:`disable`. An open backend stays the caller's to close.
    """
    _check_model(model)
    check_setting(model, config)
    owned = None if isinstance(backend, Backend) or backend == "torch" else open_backend(backend)
    opened = backend if isinstance(backend, Backend) else owned
    _install(model, partial(_softmax_for, config, opened), owned)


def check_setting(model: "PreTrainedModel", config: Config | Plan) -> None:
    """Refuse anything but a configuration, or a plan for this model."""
    if not isinstance(config, Plan):
        check_config(config)
    elif config.fingerprint != fingerprint(model, config.layers):
        raise InputError(
            f"the plan was made for {config.model}, and this model's attention weights differ: "
            "run qiattn calibrate on this one"
        )


def settings_for(config: Config | Plan, name: str) -> Config | tuple[Config, ...]:
    """The settings of the attention module of this name."""
    if isinstance(config, Config):
        return config
    if name not in config.layers:
        raise InputError(f"the plan has no settings for the attention module {name}")
    return config.layers[name]


def fingerprint(model: "PreTrainedModel", names: Iterable[str]) -> str:
    """Of the signs of some of these modules' weights, which a change of type leaves alone."""
    modules, digest = dict(_named_modules(model)), hashlib.sha256()
    for name in sorted(modules.keys() & set(names)):
        for matrix in modules[name].parameters():
            if matrix.ndim == 2:
                digest.update(matrix.detach()[:8].signbit().cpu().numpy().tobytes())
    return digest.hexdigest()[:32]


def _softmax_for(config: Config | Plan, backend: Backend | None, name: str) -> Softmax:
    return Softmax.of(settings_for(config, name), backend)


def _named_modules(model: "PreTrainedModel") -> Iterator[tuple[str, nn.Module]]:
    """Without the base model's prefix, so that the names are the same under any head."""
    for name, module in model.named_modules():
        yield name.removeprefix(f"{model.base_model_prefix}."), module


def _install(model: "PreTrainedModel", choose: Chooser, owned_backend: Backend | None) -> None:
    disable(model)
    _register()
    # Only a model that can run on SDPA is sure to do without whole masks and weights.
    is_lean = all(part._supports_sdpa for part in _submodels(model))
    implementation = _LEAN if is_lean else _EAGER
    switch = _Switch(
        choose=choose,
        needs_weights=not is_lean,
        owned_backend=owned_backend,
        previous=[(each, each._attn_implementation) for each in _unshare_configs(model)],
    )
    for name, module in _named_modules(model):
        setattr(module, _SWITCH, (switch, name))
    model.set_attn_implementation(implementation)
    # transformers only warns about a part that it cannot switch.
    unswitched = [
        type(part).__name__
        for part in _submodels(model)
        if part.config._attn_implementation != implementation
    ]
    if unswitched:
        disable(model)
        raise _not_routed(unswitched[0])


def disable(model: nn.Module) -> None:
    """Give ``model`` back the attention it had before :func:`enable`. Harmless if not enabled."""
    switches = {vars(module).pop(_SWITCH, [None])[0] for module in model.modules()}
    for switch in switches - {None}:
        for model_config, implementation in switch.previous:
            # A dict leaves the sub-configurations, which have entries of their own, alone.
            model_config._attn_implementation = {"": implementation}
        if switch.owned_backend is not None:
            switch.owned_backend.close()


@contextmanager
def enabled(
    model: "PreTrainedModel", config: Config | Plan, backend: str | Backend = "torch"
) -> Iterator[None]:
    """:func:`enable` for the length of a ``with`` block."""
    enable(model, config, backend)
    try:
        yield
    finally:
        disable(model)


@contextmanager
def replaced(model: "PreTrainedModel", choose: Chooser) -> Iterator[None]:
    """Like :func:`enabled`, with any softmaxes: for measuring and for learning."""
    _check_model(model)
    _install(model, choose, None)
    try:
        yield
    finally:
        disable(model)


def _register() -> None:
    from transformers.masking_utils import AttentionMaskInterface, eager_mask
    from transformers.modeling_utils import AttentionInterface

    for implementation, mask in ((_LEAN, blockwise_mask), (_EAGER, eager_mask)):
        AttentionInterface.register(implementation, _attention)
        # Without a mask function of the same name, attention would get no mask at all.
        AttentionMaskInterface.register(implementation, mask)


def _attention(module: nn.Module, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
    switch, name = getattr(module, _SWITCH, (None, ""))
    if switch is None:
        raise InputError(
            f"this {type(module).__name__} has the configuration of an enabled model but was "
            "not enabled itself: call qiattn.torch.enable on its model"
        )
    if switch.needs_weights:
        kwargs["output_attentions"] = True
    return attend(switch.choose(name), module, *args, **kwargs)


def _check_model(model: object) -> None:
    from transformers import PreTrainedModel

    if not isinstance(model, PreTrainedModel):
        raise InputError(
            f"enable takes a transformers model, not {type(model).__name__}: "
            "in a model of your own, call qi_softmax or scaled_dot_product_attention"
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
