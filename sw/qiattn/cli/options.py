"""Options that several commands share."""

import math
import sys
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

import attrs
import click

from qiattn.config import ORACLES, ORDERS, Config
from qiattn.errors import InputError, first_line
from qiattn.placement import DEFAULT_PLACEMENT, DTYPES, Placement
from qiattn.plan import Plan
from qiattn.search import Search

_BY_DEFAULT = click.core.ParameterSource.DEFAULT
_SETTINGS: dict[str, tuple[Any, str]] = {
    "iterations": (int, "Amplification steps, 0 to 127. 0 is plain softmax."),
    "threshold": (float, "Probability from which a token is marked."),
    "weight": (float, "Share of the amplified distribution in the output."),
    "order": (click.Choice(ORDERS), "Which steps run. The paper's setting is fixed."),
    "budget": (float, "Most probability that the guarded order may move."),
    "oracle": (click.Choice(ORACLES), "Relative scales the threshold by the row's largest."),
    "seed": (int, "Seed of the shuffled order."),
}

FILE = click.Path(dir_okay=False, path_type=Path)
FOLDER = click.Path(file_okay=False, path_type=Path)

json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
run_folder_option = click.option(
    "-o",
    "--output",
    type=FOLDER,
    help="A folder for the run.  [default: a new one in runs/]",
)
backend_option = click.option(
    "--backend", default="torch", help="torch, model, rtl, rtos, pynq or tcp://HOST:PORT."
)


class Number(click.FloatRange):
    """NaN would pass the test of any range."""

    name = "number"

    def convert(self, value: Any, param: Any, ctx: Any) -> Any:
        if math.isnan(number := super().convert(value, param, ctx)):
            self.fail(f"{value} is not a number.", param, ctx)
        return number


def those_given(options: dict[str, Any]) -> dict[str, Any]:
    """So that the others take the defaults of whatever they are passed to."""
    return {name: value for name, value in options.items() if value is not None}


def setting_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add ``--plan`` and an option for each setting, and pass them on as one ``config``."""

    @wraps(command)
    def with_config(plan: Path | None, **options: Any) -> None:
        settings = {name: options.pop(name) for name in _SETTINGS}
        source = click.get_current_context().get_parameter_source
        if plan and (given := [name for name in settings if source(name) != _BY_DEFAULT]):
            raise InputError(f"a plan holds every setting: leave out --{given[0]}, or --plan")
        command(config=Plan.load(plan) if plan else Config(**settings), **options)

    plan_option = click.option("--plan", type=Path, help="From calibrate, in place of settings.")
    decorated: Callable[..., None] = plan_option(with_config)
    for field in reversed(attrs.fields(Config)):
        kind, text = _SETTINGS[field.name]
        option = click.option(f"--{field.name}", type=kind, default=field.default, help=text)
        decorated = option(decorated)
    return decorated


def search_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add ``--search`` and ``--level``, and pass them on as one ``search``, or None."""

    @click.option("--search", is_flag=True, help="Decode from only the tokens that matter.")
    @click.option(
        "--level",
        type=float,
        help=f"A higher level fetches less. Implies --search.  [default: {Search().level:g}]",
    )
    @wraps(command)
    def with_search(search: bool, level: float | None, **options: Any) -> None:
        given = those_given({"level": level})
        command(search=Search(**given) if search or given else None, **options)

    return with_search


def refuse_search_on(backend: str) -> None:
    """For the commands that time requests: a backend's timings leave out its caches' steps."""
    if backend != "torch":
        command = click.get_current_context().info_name
        raise InputError(
            f"{command} searches only on the torch backend: leave out --backend, "
            "or use generate or eval"
        )


def placement_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add ``--device`` and ``--dtype``, and pass them on as one ``placement``."""
    default = DEFAULT_PLACEMENT

    @click.option("--device", default=default.device, help="For the model: cpu, cuda or cuda:N.")
    @click.option(
        "--dtype",
        type=click.Choice(DTYPES, case_sensitive=False),
        default=default.dtype,
        help="The type of the model's weights and activations.",
    )
    @wraps(command)
    def with_placement(device: str, dtype: str, **options: Any) -> None:
        try:
            command(placement=Placement(device, dtype), **options)
        except RuntimeError as error:
            torch = sys.modules.get("torch")  # not every command has imported it
            if torch and isinstance(error, torch.cuda.OutOfMemoryError):
                reason = first_line(error)
                raise InputError(f"{device} has too little memory in {dtype}: {reason}") from error
            raise

    return with_placement


def describe_placement(placement: Placement) -> dict[str, Any]:
    """The part of a JSON result that says where on this machine the model ran."""
    from qiattn.torch.devices import checked_device, gpu_name

    return attrs.asdict(placement) | {"gpu": gpu_name(checked_device(placement.device))}


def describe_setting(config: Config | Plan, search: Search | None = None) -> dict[str, Any]:
    """The part of a JSON result that says what was run."""
    searched = {"search": attrs.asdict(search)} if search else {}
    if isinstance(config, Plan):
        return {"plan": {"model": config.model, "calibration": config.calibration}} | searched
    return {"config": attrs.asdict(config)} | searched
