"""The ready-made studies, sized for a few minutes on two cores."""

from pathlib import Path
from typing import Any

from qiattn.config import MAX_ITERATIONS, ORDERS
from qiattn.errors import InputError
from qiattn.testbed.sweep.study import DIFFICULTIES, Study, read_study
from qiattn.testbed.workloads import LONG_NEW_TOKENS, PRESETS

_ABLATION: dict[str, dict[str, Any]] = {
    "r=1": {"iterations": 1, "order": "fixed"},
    "r=3": {"iterations": 3, "order": "fixed"},
    "r=5": {"iterations": 5, "order": "fixed"},
    "unbounded": {"iterations": MAX_ITERATIONS, "order": "optimal"},
    "r=3 shuffled": {"iterations": 3, "order": "shuffled"},
    "r=3 optimal": {"iterations": 3, "order": "optimal"},
    "our default": {},
}
_NEGATIVE: dict[str, dict[str, Any]] = {
    "long text": {"context": 768, "requests": 12},
    "short text": {"context": 64},
    "simple completion": {"context": 8, "new_tokens": 4},
    "busy host": {"context": 64, "busy": 1, "requests": 12},
    "batch over 16": {"context": 16, "batch": 24, "requests": 12},
}


def load_study(name: str, *, has_text: bool = True) -> Study:
    """A ready-made study, or a TOML file. The bundled story holds only short contexts."""
    threshold = {
        "order": "fixed",
        "context": [64, 256, 1024] if has_text else [32, 64, 128],
        "threshold": [0.1, 0.3, 0.5, 0.7, 0.9],
        "weight": [0.1, 0.4, 0.7],
        "scored_tokens": 2048,
    }
    needle = {
        "context": [256, 768],
        "difficulty": DIFFICULTIES[::2],
        "retrieval": [False, True],
        "requests": 10,
        "limit_ms": PRESETS["long-form-qa"].limit_ms,
    }
    level = {
        "level": [0, 1, 2, 4, 16],
        "context": PRESETS["long-4k"].prompt_tokens,
        "scored_tokens": 512,
        "scored_tail": 256,
        "requests": 4,
        "new_tokens": LONG_NEW_TOKENS,
        "limit_ms": PRESETS["long-4k"].limit_ms,
    }
    overshoot = {"context": [16, 128, 1024], "order": ORDERS, "iterations": range(33)}
    ready: dict[str, tuple[list[str], list[dict[str, Any]]]] = {
        "ablation": (["quality", "latency"], _cases(_ABLATION, requests=30)),
        "overshoot": (["mass"], [overshoot]),
        "threshold": (["quality"], [threshold]),
        "negative": (["latency"], _cases(_NEGATIVE, requests=30)),
        "needle": (["needle"], [needle]),
        "level": (["quality", "latency"], [level]),
    }
    if name.lower() == "level" and not has_text:
        raise InputError("level needs a long text, such as a book: give --text")
    if name.lower() in ready:
        return Study.of(name.lower(), *ready[name.lower()])
    if not Path(name).is_file():
        raise InputError(f"{name!r} is no file, and none of the studies: {', '.join(ready)}")
    return read_study(Path(name))


def default_model(study: Study) -> str:
    """A small model that can do the study's task."""
    is_demanding = "needle" in study.measure or study.name == "level"
    return "HuggingFaceTB/SmolLM2-135M" if is_demanding else "distilbert/distilgpt2"


def _cases(cases: dict[str, dict[str, Any]], **shared: Any) -> list[dict[str, Any]]:
    return [{"case": case} | shared | axes for case, axes in cases.items()]
