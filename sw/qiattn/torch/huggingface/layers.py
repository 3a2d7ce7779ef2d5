"""Finds each attention module's settings, and runs its calls with them."""

import hashlib
import warnings
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from qiattn.backends import Backend, open_backend
from qiattn.config import Config, check_config, head_configs
from qiattn.errors import InputError
from qiattn.plan import Plan
from qiattn.search import Search, check_search
from qiattn.torch.attention.call import Attended, Call
from qiattn.torch.attention.gradients import NOT_THROUGH_SEARCH, without_gradient
from qiattn.torch.attention.pages import Pages
from qiattn.torch.attention.seam import attend
from qiattn.torch.attention.searching import Searched, quickest_step, why_not_searched
from qiattn.torch.attention.uploaded import Keeper, UploadedPages
from qiattn.torch.backend import TorchBackend
from qiattn.torch.huggingface.lazy import PagedStates
from qiattn.torch.kernels.heads import Heads

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class QiAttention:
    """A model's attention under QI-Attn: called with a module's name, and that module's call.

    Args:
        model: refused if ``config`` is a plan for another model.
        config: the operator's settings, or a plan.
        backend: as :func:`qiattn.torch.enable` takes it. None is the same as ``"torch"``.
        search: if given, decode steps search a paged cache, which the backend keeps. All
            other calls then run on the host.
    """

    def __init__(
        self,
        model: "PreTrainedModel",
        config: Config | Plan,
        backend: str | Backend | None = None,
        search: Search | None = None,
    ) -> None:
        check_setting(model, config)
        check_search(search)
        if search and isinstance(backend, TorchBackend):
            backend = None
        self.search = search
        self._said: set[str] = set()
        layers = config.layers if isinstance(config, Plan) else {}
        self._by_layer = {name: Heads(configs) for name, configs in layers.items()}
        self._shared = Heads(config) if isinstance(config, Config) else None
        self._owns_backend = not isinstance(backend, Backend | None) and backend != "torch"
        self._backend = backend if isinstance(backend, Backend) else None
        if self._owns_backend:
            self._backend = open_backend(backend)  # type: ignore[arg-type]
        self._keeper: Keeper | None = None
        try:
            self._find_keeper()
        except BaseException:
            self.close()
            raise

    def __call__(self, name: str, call: Call) -> Attended:
        heads, key, value = self.heads(name, call), call.key, call.value
        if type(key) is PagedStates and type(value) is PagedStates:
            reason = "a model that changes its keys or values after caching them"
            if key.whole is value.whole is None and call.query.shape[2] == 1:
                if self._keeper or type(key.pages) is not Pages:
                    key.layer.pages = key.pages = value.pages = self.placed(key.pages)
                reason = why_not_searched(call, key.pages)  # type: ignore[assignment]
            if self.search and reason is None:
                output = self.step(name, call, key.pages, heads, counted=False).output
                if call.query.requires_grad:
                    output = without_gradient(output, NOT_THROUGH_SEARCH, call.query)
                return Attended(output)
            call = call._replace(key=key.made_whole(), value=value.made_whole())
        else:
            reason = "keys that are not in transformers' default cache, or a model in training"
        if self.search and call.query.shape[-2] == 1 < call.key.shape[-2]:
            self.say_once(name, reason)
        return attend(call, heads, None if self.search else self._backend)

    def heads(self, name: str, call: Call) -> Heads:
        """The settings of the attention module of this name."""
        if self._shared is not None:
            return self._shared
        if name not in self._by_layer:
            raise InputError(f"the plan has no settings for the attention module {name}")
        heads = self._by_layer[name]
        if len(heads.config) != call.query.shape[-3]:  # type: ignore[arg-type]
            head_configs(heads.config, call.query.shape)  # which says so
        return heads

    def placed(self, pages: Pages | UploadedPages) -> Pages | UploadedPages:
        """A layer's cache in the form that :meth:`step` takes, wherever it was kept before."""
        if isinstance(pages, UploadedPages):
            if pages.keeper is self._keeper:
                return pages
            with pages.part_of_a_step():
                pages = pages.read_back()
        return UploadedPages(pages, self._keeper) if self._keeper else pages

    def step(
        self, name: str, call: Call, pages: Pages | UploadedPages, heads: Heads, *, counted: bool
    ) -> Searched:
        """Search a cache whose last token is the query's."""
        assert self.search is not None
        if isinstance(pages, Pages):
            return quickest_step(call, pages, heads, self.search, pages.length, counted=counted)
        searched = pages.step(call, heads, self.search)
        if pages.refusal:
            self._warn(name, "decodes on the host, and not on the backend", pages.refusal)
        return searched

    def close(self) -> None:
        """Read back the caches that the backend keeps, and close it if it was opened here."""
        if self._keeper and not self._keeper.give_back():
            return  # closing the backend would lose what it still holds
        if self._owns_backend and self._backend is not None:
            self._backend.close()

    def say_once(self, name: str, reason: str) -> None:
        """Warn that a layer is not searched, unless that has been said of any."""
        if torch.compiler.is_compiling():
            from qiattn.torch.huggingface.cache import warn_while_compiling

            warn_while_compiling()
        else:
            self._warn(name, "reads its whole cache, exactly", f"the search cannot serve {reason}")

    def _warn(self, name: str, outcome: str, reason: str) -> None:
        if outcome not in self._said:
            self._said.add(outcome)
            warnings.warn(f"{name} {outcome}: {reason}", stacklevel=3)

    def _find_keeper(self) -> None:
        if self.search and self._backend is not None:
            self._keeper = Keeper(self._backend)

    def __getstate__(self) -> dict[str, Any]:
        """A copy opens a backend of its own, so only the way to open it is kept."""
        if self._backend is None:
            return vars(self)
        if self._backend.recipe is None:
            raise InputError(
                f"this model cannot be copied or pickled while it holds a live "
                f"{type(self._backend).__name__}: call qiattn.torch.disable on it first"
            )
        return vars(self) | {
            "_backend": self._backend.recipe,
            "_owns_backend": True,
            "_keeper": None,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if state["_backend"] is not None:
            name, options = state["_backend"]
            self._backend = open_backend(name, **options)
            self._find_keeper()


def check_setting(model: "PreTrainedModel", config: Config | Plan) -> None:
    """Refuse anything but a configuration, or a plan for this model."""
    if not isinstance(config, Plan):
        check_config(config)
    elif config.fingerprint != fingerprint(model, config.layers):
        raise InputError(
            f"the plan was made for {config.model}, and this model's attention weights differ: "
            "run qiattn calibrate on this one"
        )


def fingerprint(model: "PreTrainedModel", names: Iterable[str]) -> str:
    """Of the signs of some of these modules' weights, which a change of type leaves alone."""
    modules, digest = dict(named_modules(model)), hashlib.sha256()
    for name in sorted(modules.keys() & set(names)):
        for matrix in modules[name].parameters():
            if matrix.ndim == 2:
                digest.update(matrix.detach()[:8].signbit().cpu().numpy().tobytes())
    return digest.hexdigest()[:32]


def named_modules(model: "PreTrainedModel") -> Iterator[tuple[str, nn.Module]]:
    """Without the base model's prefix, so that the names are the same under any head."""
    for name, module in model.named_modules():
        yield name.removeprefix(f"{model.base_model_prefix}."), module
