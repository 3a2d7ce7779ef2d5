"""Usage: python vectors.py FOLDER. Writes the testbench's requests, and the model's replies."""

import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from qiattn import fixed, tile
from qiattn.board.design import LANES
from qiattn.diagnostics.stimulus import random_config, random_rows
from qiattn.geometry import LONGEST_ROW
from qiattn.settings import Settings, quantise
from qiattn_sim.qemu import encode_packets

#: A request and its reply.
Case = tuple[np.ndarray, np.ndarray]


def case(rows: np.ndarray, lengths: np.ndarray, settings: Settings) -> Case:
    """A tile, and its whole reply by the model. ``rows`` are masked beyond their lengths."""
    probs, steps = fixed.run(rows, settings)
    bad = ~(rows < np.inf).all(axis=1)
    parts = []
    for row, length, taken, bad_logit in zip(probs, lengths, steps, bad, strict=True):
        part = np.zeros(tile.reply_words(np.array([length]), LANES), np.uint16)
        part[:length] = row[:length].view(np.uint16)
        part[-LANES] = tile.STATUS.encode(
            steps=abs(int(taken)), reverse=settings.reverse, bad_logit=int(bad_logit)
        )
        parts.append(part)
    return tile.pack(rows, lengths, settings, LANES), np.concatenate(parts)


def random_cases(count: int, seed: int = 0) -> Iterator[Case]:
    """Tiles of every order and oracle, with masks, NaN, +inf and some of the longest rows."""
    rng = np.random.default_rng(seed)
    for index in range(count):
        lengths = rng.integers(1, rng.choice([6, 40, 400]), rng.integers(1, 20))
        if index % 16 == 0:
            lengths = np.array([LONGEST_ROW, rng.integers(1, LONGEST_ROW)])
        rows = random_rows(rng, lengths)
        for row in np.flatnonzero(rng.random(len(rows)) < 0.1):
            rows[row, rng.integers(lengths[row])] = rng.choice([np.nan, -np.nan, np.inf])
        yield case(rows, lengths, quantise(random_config(rng)))


def write_cases(folder: Path, cases: list[Case]) -> list[Path]:
    """Write the testbench's two files, and give their paths."""
    paths = [folder / "requests.bin", folder / "replies.bin"]
    for path, packets in zip(paths, zip(*cases, strict=True), strict=True):
        path.write_bytes(encode_packets(packets))
    return paths


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    write_cases(Path(sys.argv[1]), list(random_cases(64)))
