"""Random rows and settings through the RTL and the model: ``python -m qiattn_sim.soak``."""

import itertools

import click
import numpy as np

from qiattn import open_backend
from qiattn.diagnostics.stimulus import random_config, random_rows
from qiattn.geometry import LANE_COUNTS, LONGEST_ROW
from qiattn.progress import progress

_TILE_LOGITS = 200_000


@click.command()
@click.option("--logits", type=click.IntRange(min=1), default=10**9)
@click.option("--lanes", type=int, multiple=True, default=LANE_COUNTS)
@click.option("--seed", type=click.IntRange(min=0), default=0)
def main(logits: int, lanes: tuple[int, ...], seed: int) -> None:
    """Compare every bit until the cores have counted LOGITS, and fail at the first difference."""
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
    click.echo(f"Simulated {done:,} logits in {number + 1:,} tiles: every bit equals the model's.")


if __name__ == "__main__":
    main()
