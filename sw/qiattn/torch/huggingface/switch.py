"""Switches a Hugging Face model's attention to QI-Attn, and back."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor, nn

from qiattn.backends import Backend
from qiattn.config import Config
from qiattn.errors import InputError
from qiattn.plan import Plan
from qiattn.search import Search
from qiattn.torch.attention.call import Attended, Call
from qiattn.torch.huggingface import multihead
from qiattn.torch.huggingface.coverage import check_coverage, first_attention_modules, not_routed
from qiattn.torch.huggingface.interface import call_of
from qiattn.torch.huggingface.layers import QiAttention, named_modules
from qiattn.torch.huggingface.masks import described_mask

# transformers takes seconds to import and qi_softmax does not need it, so functions import it.
if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

#: Answers the call of the attention module of this name.
Attention = Callable[[str, Call], Attended]

_LEAN, _EAGER = "qiattn", "qiattn_whole_masks"
# Attention is told only which module called it, so every module of a model carries its switch.
_SWITCH = "_qiattn_switch"
# generate_batch and every other way into continuous batching go through this method.
_CONTINUOUS_BATCHING = "init_continuous_batching"


class _Switch:
    """One model's attention, and what :func:`disable` has to undo."""

    def __init__(self, attention: Attention, needs_weights: bool) -> None:
        self.attention, self.needs_weights = attention, needs_weights
        self.undo: list[Callable[[], object]] = []
        _register()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A process that loads a pickled model has not told transformers of qiattn yet."""
        vars(self).update(state)
        _register()

    def override(self, module: nn.Module, name: str, method: Callable[..., Any]) -> None:
        """Give one module a method of its own, until :func:`disable`."""
        self.undo.append(partial(_restore_method, module, name, vars(module).get(name)))
        setattr(module, name, method)


def enable(
    model: "PreTrainedModel",
    config: Config | Plan = Config(),
    backend: str | Backend = "torch",
    *,
    search: Search | None = None,
) -> None:
    """Run all of ``model``'s attention through QI-Attn, replacing any earlier setting.

    Args:
        model: a transformers model that uses the attention interface.
        config: the operator's settings, or a plan that was made for this model.
        backend: ``"torch"`` computes where the tensors are, with gradients. Any other name is
            opened here and closed by :func:`disable`. An open backend stays the caller's to close.
        search: if given, decoding fetches only the part of its cache that matters. The backend
            then keeps the cache and runs the decode steps, and all else runs where the tensors are.
    """
    _check_model(model)
    attention = QiAttention(model, config, backend, search)
    _install(model, attention, search is not None, attention.close)


def disable(model: nn.Module) -> None:
    """Give ``model`` back the attention it had before :func:`enable`. Harmless if not enabled."""
    switches = {vars(module).pop(_SWITCH, [None])[0] for module in model.modules()}
    for switch in switches - {None}:
        while switch.undo:
            switch.undo.pop()()


@contextmanager
def enabled(
    model: "PreTrainedModel",
    config: Config | Plan,
    backend: str | Backend = "torch",
    search: Search | None = None,
) -> Iterator[None]:
    """:func:`enable` for the length of a ``with`` block."""
    enable(model, config, backend, search=search)
    try:
        yield
    finally:
        disable(model)


@contextmanager
def replaced(
    model: "PreTrainedModel", attention: Attention, *, paged: bool = False
) -> Iterator[None]:
    """Like :func:`enabled`, with any attention: for measuring and for learning.

    ``paged`` gives the model the cache that a search needs.
    """
    _check_model(model)
    _install(model, attention, paged)
    try:
        yield
    finally:
        disable(model)


def _install(
    model: "PreTrainedModel", attention: Attention, paged: bool, *undo: Callable[[], None]
) -> None:
    disable(model)
    # A model that runs on one of torch's fused kernels is sure to need no whole masks or weights.
    is_lean = all(part._supports_sdpa or part._supports_flex_attn for part in _submodels(model))
    implementation = _LEAN if is_lean else _EAGER
    switch = _Switch(attention, needs_weights=not is_lean)
    configs = _unshare_configs(model)
    switch.undo += undo
    switch.undo += [partial(_choose, each, each._attn_implementation) for each in configs]
    for name, module in named_modules(model):
        setattr(module, _SWITCH, (switch, name))
        if isinstance(module, nn.MultiheadAttention):
            switch.override(module, "forward", partial(_multihead_attention, module))
        if hasattr(module, _CONTINUOUS_BATCHING):
            switch.override(module, _CONTINUOUS_BATCHING, _refuse_continuous_batching)
    for module in first_attention_modules(model) if paged else ():
        hook = module.register_forward_pre_hook(_page_the_cache, with_kwargs=True)
        switch.undo.append(partial(_remove_hook, module, hook.id))
    model.set_attn_implementation(implementation)
    # transformers only warns about a part that it cannot switch.
    for part in _submodels(model):
        if part.config._attn_implementation != implementation:
            disable(model)
            raise not_routed(type(part).__name__)
    # It also misses a configuration that a module holds and the model's own does not list.
    for each in configs:
        _choose(each, implementation)


def _choose(model_config: "PreTrainedConfig", implementation: str | None) -> None:
    # A dict leaves the sub-configurations, which have entries of their own, alone.
    model_config._attn_implementation = {"": implementation}


def _restore_method(module: nn.Module, name: str, previous: object) -> None:
    vars(module).pop(name, None)
    if previous is not None:
        setattr(module, name, previous)


def _page_the_cache(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """The first layer is the first place that sees the cache, whoever made it."""
    if not module.training and not torch.compiler.is_compiling():
        from qiattn.torch.huggingface.cache import adopt

        for argument in (*args, *kwargs.values()):
            if not isinstance(argument, Tensor):
                adopt(argument)


def _remove_hook(module: nn.Module, number: int) -> None:
    """By its number, because a copy of a hook's handle does not find the copy of its module."""
    module._forward_pre_hooks.pop(number, None)
    module._forward_pre_hooks_with_kwargs.pop(number, None)


def _register() -> None:
    from transformers.masking_utils import AttentionMaskInterface, eager_mask
    from transformers.modeling_utils import AttentionInterface

    for implementation, mask in ((_LEAN, described_mask), (_EAGER, eager_mask)):
        AttentionInterface.register(implementation, _attention)
        # Without a mask function of the same name, attention would get no mask at all.
        AttentionMaskInterface.register(implementation, mask)


def _attention(module: nn.Module, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
    """What transformers calls. It wants the output as ``[batch, queries, heads, width]``."""
    switch, name = _switch_of(module)
    if switch.needs_weights:
        kwargs["output_attentions"] = True
    output, weights = switch.attention(name, call_of(module, *args, **kwargs))
    return output.transpose(1, 2).contiguous(), weights


def _multihead_attention(module: nn.MultiheadAttention, *args: Any, **kwargs: Any) -> Any:
    switch, name = _switch_of(module)
    return multihead.forward(module, partial(switch.attention, name), *args, **kwargs)


def _switch_of(module: nn.Module) -> tuple[_Switch, str]:
    found: tuple[_Switch, str] | None = getattr(module, _SWITCH, None)
    if found is None:
        raise InputError(
            f"this {type(module).__name__} has the configuration of an enabled model but was "
            "not enabled itself: call qiattn.torch.enable on its model"
        )
    return found


def _refuse_continuous_batching(*_args: Any, **_kwargs: Any) -> NoReturn:
    raise InputError(
        "generate_batch and continuous batching bring their own attention, which is not QI-Attn: "
        "call generate on a padded batch, or qiattn.torch.disable first"
    )


def _check_model(model: object) -> None:
    from transformers import PreTrainedModel

    if not isinstance(model, PreTrainedModel):
        raise InputError(
            f"enable takes a transformers model, not {type(model).__name__}: "
            "in a model of your own, call qi_softmax or scaled_dot_product_attention"
        )
    check_coverage(model)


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
