"""The paper's figures, to print beside ours. They are of its hardware and models, not of these."""

from typing import NamedTuple


class Ablated(NamedTuple):
    """One column of its ablation."""

    p95_ms: float
    violations: float


class Negative(NamedTuple):
    """One of its negative results."""

    description: str
    speed_change: float
    p95_change_ms: float


#: By the ``case`` of our ablation. Its r = 3 in fixed order is its plain r = 3.
ABLATION = {
    "softmax": Ablated(42.3, 0.082),
    "r=1": Ablated(39.1, 0.068),
    "r=3": Ablated(35.7, 0.049),
    "r=5": Ablated(33.2, 0.031),
    "unbounded": Ablated(31.8, 0.024),
    "r=3 shuffled": Ablated(37.4, 0.057),
    "r=3 optimal": Ablated(34.1, 0.042),
}
NEGATIVE = {
    "short text": Negative("GPU under 40% busy, under 512 tokens", 0.021, -0.8),
    "simple completion": Negative("simple completion", 0.015, 0.3),
    "busy host": Negative("GPU over 90% busy", -0.032, 4.1),
    "batch over 16": Negative("batch over 16", 0.008, 1.7),
}
#: The rise in perplexity that it allows.
PERPLEXITY_LIMIT = 0.02
