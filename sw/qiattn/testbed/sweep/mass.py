"""Where the operator puts the probability of one generated row."""

import attrs
import numpy as np
from scipy.special import logsumexp, softmax

from qiattn.backends import Backend
from qiattn.config import ORDERS
from qiattn.reference import reference
from qiattn.testbed.sweep.study import Point, config_of


def measure_mass(point: Point, backend: Backend | None) -> dict[str, float]:
    """One position holds ``peak`` of the row, and the other logits are standard normal."""
    config, peak = config_of(point), point["peak"]
    rest = np.random.default_rng(0).standard_normal(point["context"] - 1)
    logits = np.append(logsumexp(rest) + np.log(peak / (1 - peak)), rest)
    plain = softmax(logits)
    marked = plain >= config.threshold * (plain.max() if config.oracle == "relative" else 1)
    run = backend.run if backend else reference
    probs = {
        order: run(logits, attrs.evolve(config, order=order)).astype(float) for order in ORDERS
    }
    ours = probs[config.order]
    masses = {"softmax_mass": float(plain[marked].sum()), "marked_mass": float(ours[marked].sum())}
    return masses | {f"distance_{k}": float(abs(ours - p).sum() / 2) for k, p in probs.items()}
