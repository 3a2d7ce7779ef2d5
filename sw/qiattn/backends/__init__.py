"""Backends: the places where rows of logits can be turned into probabilities."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from importlib import import_module
from inspect import signature
from typing import Any

from qiattn.backends.base import Backend, Counters, Result
from qiattn.errors import InputError, needing

__all__ = ["Backend", "Counters", "Result", "open_backend", "opened_backend"]

_TCP = "tcp://HOST:PORT"

# name: (module, class, the extra that it needs). Imported only when opened.
_BACKENDS = {
    "torch": ("qiattn.torch.backend", "TorchBackend", "torch"),
    "model": ("qiattn.backends.model", "ModelBackend", None),
    "rtl": ("qiattn_sim.backend", "RtlBackend", "rtl"),
    "rtos": ("qiattn_sim.rtos.backend", "RtosBackend", "rtl"),
    "pynq": ("qiattn.board.backend", "PynqBackend", None),
    _TCP: ("qiattn.service.client", "TcpBackend", None),
}


def open_backend(name: str = "torch", **options: Any) -> Backend:
    """Open a backend by name.

    ``model`` and ``rtl`` take ``lanes`` and ``max_row``; ``tcp://HOST:PORT`` takes ``key_file``
    and ``timeout``.
    """
    is_address = isinstance(name, str) and name.lower().startswith("tcp://")
    entry = _BACKENDS.get(_TCP if is_address else name)
    if entry is None:
        raise InputError(f"unknown backend {name!r}: choose one of {', '.join(_BACKENDS)}")
    module, class_name, extra = entry
    with needing(extra, f"the {name} backend"):
        backend_class: Callable[..., Backend] = getattr(import_module(module), class_name)
        if is_address:
            backend_class = partial(backend_class, name)
        if unknown := sorted(options.keys() - signature(backend_class).parameters.keys()):
            raise InputError(f"the {name} backend takes no option {unknown[0]!r}")
        backend = backend_class(**options)
    if not is_address and name != "pynq":
        backend.recipe = name, options
    return backend


def opened_backend(name: str, lanes: int | None = None) -> AbstractContextManager[Backend | None]:
    """The backend for a model's attention: None for torch, which leaves tensors where they are.

    Open it before the model, so that a wrong name or a missing tool shows before any download.
    """
    if name != "torch":
        return open_backend(name, **{} if lanes is None else {"lanes": lanes})
    if lanes is not None:
        raise InputError("the torch backend has no lanes: use --lanes with --backend model or rtl")
    return nullcontext()
