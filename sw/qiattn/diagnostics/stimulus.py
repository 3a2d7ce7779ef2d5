"""Random rows and settings that reach the corners of the core, for testbenches and soak runs."""

import numpy as np

from qiattn.config import ORACLES, ORDERS, Config


def random_rows(rng: np.random.Generator, lengths: np.ndarray) -> np.ndarray:
    """Binary16 rows of these lengths, padded with -inf, each with a character of its own."""
    shape = len(lengths), int(lengths.max())

    def per_row(*choices: float) -> np.ndarray:
        return rng.choice(choices, (shape[0], 1)).astype(np.float32)

    def sometimes(chance: np.ndarray | float) -> np.ndarray:
        return np.asarray(rng.random(shape, np.float32) < chance)

    logits = rng.standard_normal(shape, np.float32) * per_row(0, 1e-4, 0.3, 1, 1, 2, 3, 8, 700)
    logits += sometimes(1.5 / lengths[:, None]) * per_row(0, 3, 6, 9, 14, 25)
    logits += per_row(0, 0, 0, 0, -5, 100, 900, -900, 30_000, -60_000)
    logits[sometimes(per_row(0, 0, 0, 0, 0, 0.1, 0.9, 1))] = -np.inf
    logits[np.arange(shape[1]) >= lengths[:, None]] = -np.inf
    return np.asarray(logits, np.float16)


def random_config(rng: np.random.Generator) -> Config:
    """Any order and oracle, mostly with few steps and a threshold that marks something."""
    return Config(
        iterations=int(rng.choice([0, 1, 2, 3, 4, 5, 6, 7, 8, 17, 127])),
        threshold=float(rng.choice([0.3, 0.3, 1.0, 0.05, 10 ** rng.uniform(-5, 0)])),
        weight=float(rng.choice([0.7, 1.0, rng.random()])),
        order=ORDERS[rng.integers(len(ORDERS))],
        budget=float(rng.choice([1 / 32, 1.0, 10 ** rng.uniform(-4, 0)])),
        oracle=ORACLES[rng.integers(len(ORACLES))],
        seed=int(rng.integers(1 << 16)),
    )
