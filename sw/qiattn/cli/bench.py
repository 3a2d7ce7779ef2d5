"""``qiattn bench``: latency, measured here. ``qiattn project`` shares some of this."""

import json
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs
import click

from qiattn.backends import opened_backend
from qiattn.cli.options import (
    Number,
    backend_option,
    describe_placement,
    describe_setting,
    json_option,
    placement_options,
    refuse_search_on,
    run_folder_option,
    search_options,
    setting_options,
    those_given,
)
from qiattn.cli.recording import recording
from qiattn.config import Config
from qiattn.errors import InputError
from qiattn.placement import Placement
from qiattn.plan import Plan
from qiattn.progress import LOADING, notice, progress, say
from qiattn.search import Search
from qiattn.texts import STORY

if TYPE_CHECKING:
    from qiattn.runs.store import Run
    from qiattn.testbed.arrivals import Arrivals
    from qiattn.testbed.workloads import Workload

_TOO_LONG = ("timeline", "engine")
POSITIVE = Number(min=0, min_open=True)
_RUN_OPTIONS = [
    click.option(
        "--workload",
        default="dialogue",
        help="dialogue, code, summarisation, long-form-qa, long-4k, long-8k, long-16k, "
        "or a TOML file.",
    ),
    click.option("--requests", type=click.IntRange(2, 1_000_000), help="How many to time."),
    click.option("--rate", type=POSITIVE, help="Requests a second."),
    click.option(
        "--load",
        type=POSITIVE,
        help="Or as a share of what the slowest can serve.  [default: 0.5]",
    ),
    click.option(
        "--burst",
        type=float,
        help="Requests in a burst, on average.  [default: 1, which is Poisson]",
    ),
    click.option("--trace", help="A CSV or JSON Lines file of requests, in place of those three."),
    run_folder_option,
    json_option,
]


def run_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options that both commands take, and pass on a workload and its arrivals."""

    @wraps(command)
    def prepared(workload: str, rate: float | None, output: Path | None, **options: Any) -> None:
        from qiattn.runs.store import unused_folder
        from qiattn.testbed.arrivals import Arrivals
        from qiattn.testbed.workloads import load_workload

        pace = {name: options.pop(name) for name in ("load", "burst", "trace")}
        given = those_given(pace | {"per_s": rate})
        if {"per_s", "load"} <= given.keys() or ("trace" in given and len(given) > 1):
            raise InputError("give one of --rate, --load and --trace; a trace takes no --burst")
        folder = unused_folder(output, command.__name__)
        command(
            workload=load_workload(workload), arrivals=Arrivals(**given), folder=folder, **options
        )

    decorated: Callable[..., None] = prepared
    for option in reversed(_RUN_OPTIONS):
        decorated = option(decorated)
    return decorated


@click.command()
@click.argument("model")
@backend_option
@placement_options
@click.option("--text", type=Path, help="For the prompts.  [default: a story of 250 words]")
@click.option("--prompt-tokens", type=int, help="In place of the workload's.")
@click.option("--new-tokens", type=int, help="In place of the workload's.")
@click.option("--batch", type=int, help="In place of the workload's.")
@click.option("--warm-up", type=click.IntRange(min=1), default=3, help="Untimed requests.")
@run_options
@setting_options
@search_options
def bench(
    model: str,
    backend: str,
    placement: Placement,
    text: Path | None,
    warm_up: int,
    workload: "Workload",
    requests: int | None,
    arrivals: "Arrivals",
    folder: Path,
    as_json: bool,
    config: Config | Plan,
    search: Search | None,
    **sizes: Any,
) -> None:
    """Time MODEL with QI-Attn beside softmax, on 100 requests by default.

    A prompt of over 1,024 tokens is prefilled once, and then 20 requests reuse its cache.

    MODEL is a Hugging Face name or a folder. Or it is tinyllama, phi-3-mini or llama-2-7b, which
    are made with random weights and need no download.
    """
    if search:
        refuse_search_on(backend)
    with notice(LOADING):
        from qiattn.quality.windows import read_corpus
        from qiattn.runs.store import Run
        from qiattn.testbed.bench import Bench
        from qiattn.testbed.random_model import RandomModel, is_preset
        from qiattn.torch.huggingface.language_model import LanguageModel

    workload = attrs.evolve(workload, **those_given(sizes))
    corpus = read_corpus(text) if text else STORY
    is_random = is_preset(model)
    subject = describe_placement(placement) | {"random_weights": is_random}
    with opened_backend(backend) as opened:
        loaded = (
            RandomModel(model, placement, workload, caches=2 if workload.shared_tokens else 1)
            if is_random
            else LanguageModel(model, placement)
        )
        timed = Bench(loaded, config, opened, search, corpus)
        with notice("Prefilling and warming up" if workload.shared_tokens else "Warming up"):
            laid_out = timed.requests(workload, arrivals, requests, warm_up)
        settings: dict[str, Any] = {"model": loaded.name, "backend": backend.partition("://")[0]}
        settings |= subject | describe_setting(config, search) | {"text": text and text.name}
        settings |= {"workload": attrs.asdict(workload), "arrivals": attrs.asdict(arrivals)}
        basis: Any = "simulator" if opened and opened.simulated else "measured"
        with recording(Run.create(folder, "bench", basis, settings)) as run:
            run.details = timed.details
            run.save()
            pairs = timed.run(workload, laid_out)
            for pair in progress(pairs, total=len(laid_out), unit="request"):
                run.add(pair)
    show(run, as_json, **subject, search=run.setting("search"))


def show(run: "Run", as_json: bool, **also_in_json: Any) -> None:
    """Print the summary of a run that has just been stored."""
    from qiattn.testbed.summary import summarise
    from qiattn.testbed.terminal import describe, ways_of

    samples, limit_ms = run.samples(), run.settings["workload"]["limit_ms"]
    summaries = {way: summarise(samples, limit_ms, way) for way in ways_of(run)}
    if not as_json:
        say(f"{describe(run, summaries)}\nSaved in {run.folder}; see it with qiattn report")
        return
    first, *others = summaries
    found = {"run": str(run.folder), "basis": run.basis} | also_in_json | summaries[first].as_json()
    found |= {name: value for name, value in run.details.items() if name not in _TOO_LONG}
    if run.kind == "projection":
        found["ways"] = {way: summaries[way].as_json() for way in others}
    say(json.dumps(found))
