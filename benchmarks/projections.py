"""For which hosts and contexts a board wins. Every figure is projected, as by qiattn project."""

import attrs
import click

from qiattn.errors import InputError
from qiattn.testbed.costs import request_costs
from qiattn.testbed.deployment import Deployment
from qiattn.testbed.hosts import HOSTS
from qiattn.testbed.links import LINKS
from qiattn.testbed.projection import sizes_of
from qiattn.testbed.shapes import load_shape
from qiattn.testbed.summary import WAYS
from qiattn.testbed.trace import Request
from qiattn.testbed.workloads import PRESETS

_SMALL = "HuggingFaceTB/SmolLM2-135M"
_CASES = (
    ("tinyllama", "rtx-3080"),
    ("tinyllama", "small-arm"),
    (_SMALL, "small-arm"),
    (_SMALL, "zynq"),
)
_CONTEXTS = (1024, 4096, 8192, 16_383)


def _tokens_per_s(model: str, host: str, context: int) -> list[str]:
    shape, link = load_shape(model), LINKS["board" if host == "zynq" else "ethernet"]
    try:
        machine = HOSTS[host].holding(shape, context, None)
    except InputError:
        return ["does not fit"] * (1 + len(WAYS))
    deployment = Deployment(shape=shape, context=context, host=machine, link=link)
    workload = attrs.evolve(PRESETS["dialogue"], prompt_tokens=context, new_tokens=1)
    sizes = sizes_of(workload, [Request(0)], is_one_step=True)
    return [
        "-"
        if deployment.why_not(way, context, 1)
        else f"{1 / request_costs(deployment, way, sizes)[0].total_s[0]:.3g}"
        for way in ("softmax", *WAYS)
    ]


@click.command(help=__doc__)
def main() -> None:
    names = ["Model", "Host", "Context", "softmax", *WAYS.values()]
    click.echo(f"| {' | '.join(names)} |\n|{'---|' * len(names)}")
    for model, host in _CASES:
        for context in _CONTEXTS:
            case = [model.rpartition("/")[2], f"`{host}`", f"{round(context / 1024)}K"]
            click.echo(f"| {' | '.join([*case, *_tokens_per_s(model, host, context)])} |")


if __name__ == "__main__":
    main()
