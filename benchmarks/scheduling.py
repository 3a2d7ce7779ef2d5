"""The firmware's policies under load, and what it costs the core. Every figure is simulated.

Exits with 1 if a target is missed.
"""

import sys
from collections.abc import Sequence
from pathlib import Path

import click
import numpy as np
from matplotlib.figure import Figure
from tqdm.contrib.itertools import product

from qiattn.board.design import CLOCK_MHZ
from qiattn.files import write_picture
from qiattn.rtos.layout import Policy
from qiattn.testbed.traffic import (
    MIX,
    STEP_CACHE_BYTES,
    STEP_MIX,
    Stream,
    Streams,
    bursty_schedule,
    play,
    throughput_lost,
    violation_rates,
)
from qiattn_sim.rtos.system import System

LEAST_GAIN = 10
MOST_COST, MOST_COST_OF_SMALL_TILES = 0.01, 0.25
_LOADS = (0.5, 0.6, 0.7, 0.8, 0.9, 1.0, 1.1, 1.2)
_HEADLINE_LOAD = 0.9
_OTHER_SHAPES = (Stream("12 x 128", (128,) * 12, 0), Stream("2,048 x 128", (128,) * 2048, 0))


def _policies(
    mix: Streams, requests: int, loads: Sequence[float]
) -> dict[tuple[float, Policy], list[float]]:
    rates = {}
    for load, policy in product(loads, list(Policy), leave=False, disable=None):
        schedule = bursty_schedule(mix, requests, load, CLOCK_MHZ)
        system = System(policy=policy, rtl=False, cache_bytes=STEP_CACHE_BYTES * (mix is STEP_MIX))
        latencies = play(system, mix, schedule)
        rates[load, policy] = violation_rates(mix, schedule, latencies)
        if load != _HEADLINE_LOAD:
            continue
        for index, stream in enumerate(mix):
            own = latencies[schedule.streams == index]
            p50, p99 = 1e3 * np.percentile(own[np.isfinite(own)], [50, 99])
            click.echo(
                f"{policy.name:9}{stream.name:9}{len(own):7} tiles  violations "
                f"{rates[load, policy][index]:7.2%}  (refused {np.isinf(own).mean():7.2%})  "
                f"p50 {p50:6.2f} ms  p99 {p99:6.2f} ms"
            )
        click.echo(f"{'':9}processor {system.processor_s / system.now_s:.1%} busy")
    return rates


def _plot(rates: dict[tuple[float, Policy], list[float]], path: Path) -> None:
    figure = Figure(figsize=(10, 3.2), layout="constrained")
    panels = figure.subplots(1, len(MIX), sharey=True)
    for index, (stream, axes) in enumerate(zip(MIX, panels, strict=True)):
        for policy, marker in zip(Policy, "so^", strict=True):
            percents = [100 * rates[load, policy][index] for load in _LOADS]
            axes.plot(100 * np.array(_LOADS), percents, marker=marker, label=policy.name)
        title = f"{stream.name}, due in {1e3 * (stream.deadline_s or 0):g} ms"
        axes.set(title=title, xlabel="load, %")
        axes.grid(alpha=0.3)
    panels[0].set_ylabel("late or refused, % (simulated)")
    panels[0].legend()
    write_picture(path, figure)


@click.command(help=__doc__)
@click.option("--requests", default=20_000, show_default=True)
@click.option("--picture", type=Path, default=Path("build/scheduling.png"), show_default=True)
def main(requests: int, picture: Path) -> None:
    click.echo("Rows, on the core")
    rates = _policies(MIX, requests, _LOADS)
    _plot(rates, picture)
    click.echo("Steps and uploads, on the engine")
    met = [
        each[_HEADLINE_LOAD, Policy.FIFO][0]
        >= LEAST_GAIN * each[_HEADLINE_LOAD, Policy.PRIORITY][0]
        for each in (rates, _policies(STEP_MIX, requests, [_HEADLINE_LOAD]))
    ]
    mixed = throughput_lost(MIX, bursty_schedule(MIX, 200, 1, CLOCK_MHZ).streams)
    click.echo(f"Throughput lost on the RTL: {mixed:.2%} on the mix")
    for stream in (*MIX, *_OTHER_SHAPES):
        count = min(250, 4_000_000 // stream.cycles)
        lost = throughput_lost((stream,), np.zeros(count, int))
        click.echo(f"  {lost:.2%} on {stream.name} alone")
        met.append(lost < MOST_COST_OF_SMALL_TILES)
    sys.exit(not all(met) or mixed > MOST_COST)


if __name__ == "__main__":
    main()
