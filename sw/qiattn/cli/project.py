"""``qiattn project``: latency with the search or a board, from stated figures."""

from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs
import click

from qiattn.cli.bench import POSITIVE, run_options, show
from qiattn.cli.options import Number, those_given
from qiattn.cli.recording import recording
from qiattn.errors import InputError
from qiattn.progress import notice, progress

if TYPE_CHECKING:
    from qiattn.testbed.arrivals import Arrivals
    from qiattn.testbed.hosts import Host
    from qiattn.testbed.workloads import Workload

_BATCH = 1000


@click.command()
@click.argument("model")
@click.option(
    "--context",
    type=int,
    help="In place of the workload's prompt, up to 16,384. Under a limit per token, a request "
    "is then one decode step.",
)
@click.option(
    "--host",
    help="rtx-3080, small-arm, zynq, or the folder of a bench.  "
    "[default: rtx-3080, or zynq with --link board]",
)
@click.option("--host-ms", type=POSITIVE, help="A token with softmax, in place of the host's.")
@click.option("--host-logits-per-s", type=POSITIVE, help="In place of the host's softmax.")
@click.option("--host-gb", type=POSITIVE, help="In place of the host's memory.")
@click.option(
    "--weight-bits", type=click.IntRange(2, 32), help="[default: 16, 8 or 4: the most that fit]"
)
@click.option(
    "--link",
    help="ethernet, board, or a file from doctor --json.  "
    "[default: ethernet, or board with --host zynq]",
)
@click.option("--link-mb-s", type=POSITIVE, help="In place of the link's rate.")
@click.option("--ddr-mb-s", type=Number(min=160), help="The board's.  [default: 1575]")
@click.option("--shared-load", type=Number(0, 1.2), help="Of the core, by others' prefills.")
@click.option("--policy", type=click.Choice(["fifo", "priority", "edf"]), default="priority")
@run_options
def project(
    model: str,
    context: int | None,
    host: str | None,
    host_ms: float | None,
    host_logits_per_s: float | None,
    host_gb: float | None,
    weight_bits: int | None,
    link: str | None,
    link_mb_s: float | None,
    policy: str,
    workload: "Workload",
    requests: int | None,
    arrivals: "Arrivals",
    folder: Path,
    as_json: bool,
    **board: Any,
) -> None:
    """Project 10,000 requests: softmax, core offload, the host's search, and the engine.

    MODEL is tinyllama, phi-3-mini, llama-2-7b, or any model whose config can be had.
    """
    from qiattn.rtos.layout import Policy
    from qiattn.runs.store import Run
    from qiattn.testbed import projection
    from qiattn.testbed.deployment import Deployment
    from qiattn.testbed.links import load_link
    from qiattn.testbed.shapes import load_shape
    from qiattn.testbed.trace import Request

    shape, trace = load_shape(model), arrivals.traced(requests)
    if context is not None and context < 1:
        raise InputError(f"the context must be at least 1, not {context}")
    if context and trace and trace.has_sizes:
        raise InputError("the trace gives the sizes: leave out --context")
    is_one_step = bool(context) and workload.measure == "per_token"
    workload = attrs.evolve(workload, prompt_tokens=context or workload.prompt_tokens)
    workload = attrs.evolve(workload, new_tokens=1) if is_one_step else workload
    sized = trace.requests if trace else [Request(0)]
    sizes = projection.sizes_of(workload, sized, is_one_step=is_one_step)
    context = round(sizes.prompt.mean())

    link = link or ("board" if str(host).lower() == "zynq" else "ethernet")
    chosen = load_link(link, shape.heads * context)
    machine = _host(host, host_ms, host_logits_per_s, host_gb, has_link=chosen.mb_s is not None)
    machine = machine.holding(
        shape, sizes.batch * int((sizes.prompt + sizes.new).max()), weight_bits
    )
    deployment = Deployment(
        shape=shape,
        context=context,
        host=machine.timed_at(host_ms / 1e3, shape, context, sizes.batch) if host_ms else machine,
        link=attrs.evolve(chosen, mb_s=link_mb_s or chosen.mb_s),
        policy=Policy[policy.upper()],
        **those_given(board),
    )
    with notice("Projecting"):
        wanted = trace.requests if trace else requests or projection.REQUESTS
        found = projection.project(deployment, workload, sizes, arrivals, wanted)
    settings = {"model": model, "deployment": attrs.asdict(deployment) | {"policy": policy}}
    settings |= {"workload": attrs.asdict(workload), "arrivals": attrs.asdict(arrivals)}
    described = settings | {"ways": found.ways, "assumed": found.assumed}
    with recording(Run.create(folder, "projection", "projected", described)) as run:
        for _ in progress(range(0, found.requests, _BATCH), unit="request", unit_scale=_BATCH):
            run.add(chain.from_iterable(islice(found.samples, _BATCH)))
        run.details = found.details | ({"trace": trace.details()} if trace else {})
    show(run, as_json, assumed=found.assumed)


def _host(
    name: str | None,
    token_ms: float | None,
    logits_per_s: float | None,
    memory_gb: float | None,
    *,
    has_link: bool,
) -> "Host":
    """The host with the figures that replace its own. They go into its name, to tell it apart."""
    from qiattn.testbed.hosts import HOSTS, load_host

    host = load_host(name or ("rtx-3080" if has_link or token_ms else "zynq"))
    figures = [f"{token_ms:g} ms a token"] if token_ms else []
    figures += [f"{logits_per_s / 1e6:g} M logits/s"] if logits_per_s else []
    if token_ms and not name:
        # Only the proportions of its parts are the preset's.
        host = attrs.evolve(HOSTS["rtx-3080"], name="your own", memory_gb=None, basis="as given")
    given = those_given({"logits_per_s": logits_per_s, "memory_gb": memory_gb})
    title = f"{host.name} ({', '.join(figures)})" if figures else host.name
    return attrs.evolve(host, name=title, **given)
