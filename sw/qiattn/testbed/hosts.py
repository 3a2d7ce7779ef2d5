"""The machine that runs the model, as a projection takes it: a preset, or from a bench."""

from pathlib import Path
from typing import Any

import attrs
import numpy as np

from qiattn.errors import InputError
from qiattn.runs.store import Run, folder_of, holds_run
from qiattn.testbed.links import BYTES_PER_LOGIT
from qiattn.testbed.shapes import Shape, load_shape
from qiattn.testbed.terminal import host_of

WEIGHT_BITS = (16, 8, 4)


@attrs.frozen(kw_only=True)
class Host:
    """Each part of a token takes as long as its reading or its arithmetic, whichever is longer.

    Attributes:
        memory_gb: for the weights and the cache, or None if it is not known.
        gb_s, gflops: what its memory and its arithmetic sustain.
        logits_per_s: the speed of its own softmax.
        slowness: how many times longer than a desktop's its processor takes over packing.
        runs_torch: whether the search can run there.
        weight_bits, cache_bits: of each number.
    """

    name: str
    memory_gb: float | None
    gb_s: float
    gflops: float
    logits_per_s: float
    slowness: float = 1.0
    runs_torch: bool = True
    weight_bits: int = 16
    cache_bits: int = 16
    basis: str = "estimated"

    def weights_s(self, shape: Shape, tokens: Any) -> Any:
        """All but attention, for so many tokens together."""
        return self._bound_s(shape.parameters * self.weight_bits / 8, 2 * shape.parameters * tokens)

    def products_s(self, shape: Shape, cached: Any, seen: Any) -> Any:
        """Attention's two products, over a cache of so many tokens.

        ``seen`` counts each token once for every query that sees it.
        """
        flops = 4 * shape.layers * shape.heads * shape.head_width * seen
        return self._bound_s(shape.cached_numbers(cached) * self.cache_bits / 8, flops)

    def softmax_s(self, shape: Shape, seen: Any) -> Any:
        """The rest of attention, and all that offloading to the core saves."""
        return shape.layers * shape.heads * seen / self.logits_per_s

    def token_s(self, shape: Shape, context: int, batch: int = 1) -> float:
        """One decode step."""
        attention_s = self.products_s(shape, context, context) + self.softmax_s(shape, context)
        return float(self.weights_s(shape, batch) + batch * attention_s)

    def timed_at(self, token_s: float, shape: Shape, context: int, batch: int = 1) -> "Host":
        """The same host, made faster or slower so that this step takes that long."""
        softmax_s = batch * self.softmax_s(shape, context)
        if not token_s > softmax_s:
            raise InputError(
                f"the host's softmax alone takes {1e3 * softmax_s:.3g} ms of a token's "
                f"{1e3 * token_s:.3g}: give a larger --host-ms"
            )
        speed = (self.token_s(shape, context, batch) - softmax_s) / (token_s - softmax_s)
        return attrs.evolve(self, gb_s=self.gb_s * speed, gflops=self.gflops * speed)

    def holding(self, shape: Shape, tokens: int, weight_bits: int | None) -> "Host":
        """With those weights, or else the widest that fit beside a cache of so many tokens."""
        cache_gb = shape.cached_numbers(tokens) * self.cache_bits / 8e9
        narrower = [bits for bits in WEIGHT_BITS if bits < self.weight_bits]
        for bits in [weight_bits] if weight_bits else [self.weight_bits, *narrower]:
            weights_gb = shape.parameters * bits / 8e9
            if weights_gb + cache_gb <= (self.memory_gb or np.inf):
                return attrs.evolve(self, weight_bits=bits)
        raise InputError(
            f"{shape.name} does not fit in the {self.memory_gb:g} GB of the host, {self.name}: its "
            f"weights take {weights_gb:.3g} GB in {bits} bits, and its cache {cache_gb:.3g} GB. "
            "Choose a smaller model, a shorter context, another --host, or --host-gb"
        )

    def _bound_s(self, size: Any, flops: Any) -> Any:
        return np.maximum(size / self.gb_s, flops / self.gflops) / 1e9

    def __str__(self) -> str:
        return (
            f"{self.name}, with {self.gb_s:,.3g} GB/s, {self.gflops:,.0f} GFLOP/s and a softmax of "
            f"{self.logits_per_s / 1e6:,.0f} M logits/s ({self.basis}), and weights of "
            f"{self.weight_bits} bits"
        )


#: docs/latency.md says where each figure comes from.
HOSTS = {
    "rtx-3080": Host(name="RTX 3080", memory_gb=10, gb_s=760, gflops=59_500, logits_per_s=190e9),
    "small-arm": Host(
        name="four Cortex-A72s", memory_gb=3.5, gb_s=4, gflops=20, logits_per_s=200e6, slowness=5
    ),
    "zynq": Host(
        name="the Zynq's Cortex-A9s",
        memory_gb=0.4,
        gb_s=0.5,
        gflops=2,
        logits_per_s=12e6,
        slowness=25,
        runs_torch=False,
    ),
}


def load_host(name: str) -> Host:
    """A preset, or the machine of a stored bench."""
    if name.lower() in HOSTS:
        return HOSTS[name.lower()]
    if not holds_run(folder_of(Path(name))):
        raise InputError(f"the host {name!r} is no run's folder, and none of {', '.join(HOSTS)}")
    run = Run.load(Path(name))
    if run.kind != "bench":
        raise InputError(f"{name} holds a {run.kind}: a host needs a run of qiattn bench")
    try:
        return _fitted(run)
    except (LookupError, TypeError) as error:
        raise InputError(f"{name} is damaged, or has no finished request: {error!r}") from error


def _fitted(run: Run) -> Host:
    """Its arithmetic from the bench's prefills, and its memory from the decode steps."""
    shape, samples = load_shape(run.settings["model"]), run.samples()
    plain = samples[(samples["variant"] == "softmax") & (samples["new_tokens"] > 1)]
    if plain.empty:
        raise InputError(f"{run.folder} timed no decode step: run it with more --new-tokens")
    batch, bits = int(plain["batch"].iloc[0]), 32 if run.setting("dtype") == "float32" else 16
    unit = Host(
        name=host_of(run),
        memory_gb=None,
        gb_s=np.inf,
        gflops=1,
        logits_per_s=np.inf,
        weight_bits=bits,
        cache_bits=bits,
        basis=f"fitted to {run.folder}",
    )
    prompts = run.details.get("shared_tokens") or plain["prompt_tokens"].to_numpy()
    prefill_s = run.details.get("softmax_prefill_s") or plain["first_token_s"].mean()
    work = unit.weights_s(shape, batch * prompts) + batch * unit.products_s(
        shape, 0, prompts**2 / 2
    )
    gflops = float(np.mean(work) / prefill_s)

    context = round((plain["prompt_tokens"] + plain["new_tokens"] / 2).mean())
    token_s = float(np.concatenate(plain["between_tokens_s"].tolist()).mean())
    reading = attrs.evolve(unit, gb_s=1, gflops=np.inf, logits_per_s=1e9 / BYTES_PER_LOGIT)
    gb_s = reading.token_s(shape, context, batch) / token_s
    host = attrs.evolve(unit, gb_s=gb_s, gflops=gflops, logits_per_s=1e9 * gb_s / BYTES_PER_LOGIT)
    return host.timed_at(token_s, shape, context, batch)
