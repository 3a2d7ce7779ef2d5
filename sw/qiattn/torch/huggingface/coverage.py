"""Finds attention that transformers' interface does not reach, so that none stays softmax."""

import inspect
import re
from collections.abc import Iterator
from functools import cache
from types import CodeType

from torch import nn

from qiattn.errors import InputError
from qiattn.torch.huggingface.multihead import can_switch

_INTERFACE = "ALL_ATTENTION_FUNCTIONS"
_SOFTMAX_NAMES = {"softmax", "Softmax", "scaled_dot_product_attention", "eager_attention_forward"}
# Routers, pooling and losses use a softmax too, so the class's name has to tell them apart.
_ATTENTION_CLASS = re.compile("Attention|Attn")


def check_coverage(model: nn.Module) -> None:
    """Refuse a model that has no attention behind the interface, or has some outside it."""
    names = {each: _names_in(each) for each in set(map(type, model.modules()))}
    for module in model.modules():
        if _has_own_softmax(module, names[type(module)]):
            raise not_routed(f"{type(module).__name__}, in {type(model).__name__},")
    if not any(_INTERFACE in each for each in names.values()):
        raise not_routed(type(model).__name__)


def first_attention_modules(model: nn.Module) -> list[nn.Module]:
    """In each stack of layers, the attention modules that run first."""
    numbered = [
        (name, module)
        for name, module in model.named_modules()
        if isinstance(getattr(module, "layer_idx", None), int)
        and _INTERFACE in _names_in(module.__class__)
    ]
    # Names that differ only in their numbers are of the same stack.
    return list({re.sub(r"\d+", "", name): module for name, module in reversed(numbered)}.values())


def not_routed(name: str) -> InputError:
    """The error for a model, or a part of one, that cannot be switched."""
    return InputError(f"{name} does not use transformers' attention interface, which qiattn needs")


def _has_own_softmax(module: nn.Module, names: frozenset[str]) -> bool:
    if isinstance(module, nn.MultiheadAttention):
        return not can_switch(module)
    if isinstance(
        module, nn.TransformerEncoderLayer
    ):  # its fast path bypasses its attention module
        return True
    is_attention = _ATTENTION_CLASS.search(type(module).__name__) is not None
    return is_attention and _INTERFACE not in names and not names.isdisjoint(_SOFTMAX_NAMES)


@cache
def _names_in(module_class: type) -> frozenset[str]:
    """The globals and attributes that a class's methods mention, inherited methods included."""
    from transformers import PreTrainedModel

    names: set[str] = set()
    for each in set(module_class.__mro__) - set(PreTrainedModel.__mro__):
        for member in vars(each).values():
            member = getattr(member, "__func__", member)  # of a static or class method
            if inspect.isfunction(member) and hasattr(inner := inspect.unwrap(member), "__code__"):
                names.update(_names_of(inner.__code__))
    return frozenset(names)


def _names_of(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for nested in code.co_consts:
        if isinstance(nested, CodeType):
            yield from _names_of(nested)
