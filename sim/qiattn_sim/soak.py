"""Random tiles through the RTL and the models: ``python -m qiattn_sim.soak``."""

import itertools

import click
import numpy as np

from qiattn import open_backend
from qiattn.diagnostics.stimulus import random_config, random_rows
from qiattn.errors import DeviceError
from qiattn.geometry import LANE_COUNTS, LONGEST_ROW
from qiattn.progress import progress
from qiattn_sim import trials
from qiattn_sim.checker import ABORTS, Checker, bound
from qiattn_sim.engine import STATED_TIMING, Timing

_TILE_LOGITS = 200_000


def soak_cores(logits: int, lanes: tuple[int, ...], seed: int) -> str:
    """Compare every bit until the cores have counted that many logits. Gives a summary."""
    model, cores = open_backend("model"), [open_backend("rtl", lanes=count) for count in lanes]
    # The simulator's speed grows with the lanes, so each core gets about the same time.
    shares = np.array(lanes) / sum(lanes)
    with progress(total=logits, unit=" logits", unit_scale=True) as bar:
        for number in itertools.count():
            rng = np.random.default_rng([seed, number])
            longest = round(LONGEST_ROW ** rng.uniform(0.2, 1))
            lengths = rng.integers(1, longest + 1, min(_TILE_LOGITS // longest, 500))
            rows, config = random_rows(rng, lengths), random_config(rng)
            choice = rng.choice(len(cores), p=shares)
            got, expected = (each.run_with_status(rows, config) for each in (cores[choice], model))
            if got.rows_unlike(expected):
                raise click.ClickException(
                    f"tile {number} of seed {seed} differs on {lanes[choice]} lanes, with {config}"
                )
            done = sum(core.counters().elements for core in cores)
            bar.update(done - bar.n)
            if done >= logits:
                break
    return f"Simulated {done:,} logits in {number + 1:,} tiles: every bit equals the model's."


def soak_engine(cycles: int, seed: int) -> str:
    """Random caches, steps, memory timings and aborts, for that many cycles. Gives a summary."""
    checker, steps, aborted = Checker(np.random.default_rng(seed)), 0, 0
    with progress(total=cycles, unit=" cycles", unit_scale=True) as bar:
        for number in itertools.count():
            rng = np.random.default_rng([seed, number])
            scene, timing = trials.random_scene(rng), _random_timing(rng)
            played = trials.play(scene, rng)
            try:
                if rng.random() < 0.3:
                    step, how = played.steps[0], ABORTS[rng.integers(len(ABORTS))]
                    aborted += checker.abort(step, 3 + int(rng.integers(bound(step))), how, timing)
                # A long upload would take most of the cycles, and its tiles are all alike.
                checker.run_all(played._replace(stores=played.stores[-1:]), timing)
            except DeviceError as error:
                raise click.ClickException(
                    f"{error}, in scene {number} of seed {seed}: {scene}, {timing}"
                ) from error
            steps += len(played.steps)
            bar.update(checker.engine.cycle - bar.n)
            if checker.engine.cycle >= cycles:
                break
    return (
        f"Simulated {checker.engine.cycle:,} cycles of the engine, with {steps:,} steps and "
        f"{aborted:,} more that were aborted: every bit equals the model's."
    )


def _random_timing(rng: np.random.Generator) -> Timing:
    if rng.random() < 0.7:
        return STATED_TIMING
    return Timing(int(rng.integers(1, 150)), int(rng.integers(2, 17)), rng.uniform(4, 16))


@click.command()
@click.option("--logits", type=click.IntRange(min=0), default=10**9, help="For the cores.")
@click.option("--lanes", type=int, multiple=True, default=LANE_COUNTS)
@click.option("--cycles", type=click.IntRange(min=0), default=3 * 10**7, help="For the engine.")
@click.option("--seed", type=click.IntRange(min=0), default=0)
def main(logits: int, lanes: tuple[int, ...], cycles: int, seed: int) -> None:
    """Compare the cores and then the engine with their models, and fail at the first difference."""
    if logits:
        click.echo(soak_cores(logits, lanes, seed))
    if cycles:
        click.echo(soak_engine(cycles, seed))


if __name__ == "__main__":
    main()
