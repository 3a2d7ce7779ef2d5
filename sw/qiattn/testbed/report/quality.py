"""What ``qiattn eval --json`` found, and which runs it speaks for."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs

from qiattn.errors import InputError
from qiattn.files import read_text
from qiattn.testbed.intervals import Estimate
from qiattn.testbed.report.loading import Timed
from qiattn.testbed.shapes import SHAPES
from qiattn.testbed.terminal import has_random_weights

_MAX_FILE_BYTES = 16 << 20


@attrs.frozen(kw_only=True)
class Quality:
    """One setting's change in one model's perplexity. ``passed`` is by the limit that eval had."""

    path: Path
    model: str
    setting: dict[str, Any]
    context: int
    change: Estimate
    passed: bool

    @classmethod
    def load(cls, path: Path) -> "Quality":
        """Read a file of ``qiattn eval --json``."""
        text = read_text(path, _MAX_FILE_BYTES)
        try:
            stored = json.loads(text)
            change = Estimate(*map(float, (stored["change"], *stored["interval"])))
            setting = _setting(stored)
            if not setting.keys() - {"search"} or not isinstance(stored["passed"], bool):
                raise ValueError("it has no setting, or no verdict")
            return cls(
                path=path,
                model=str(stored["model"]),
                setting=setting,
                context=int(stored["context"]),
                change=change,
                passed=stored["passed"] and math.isfinite(change.value),
            )
        except (LookupError, TypeError, ValueError) as error:
            raise InputError(f"{path} is not a result of qiattn eval --json: {error!r}") from error

    @property
    def improves(self) -> bool:
        """Whether perplexity falls, beyond doubt."""
        return self.passed and self.change.high < 0

    def speaks_for(self, timed: Timed) -> bool:
        """A bench needs its own model, setting and search. A projection holds for any setting."""
        if has_random_weights(timed.run):
            return False
        if timed.run.kind == "bench":
            return self.model == timed.model and self.setting == _setting(timed.run.settings)
        if ("search" in self.setting) != timed.searches:
            return False
        preset = timed.model.lower()
        return self.model == timed.model or (preset in SHAPES and preset in self.model.lower())


def quality_of(timed: Timed, known: Sequence[Quality]) -> Quality | None:
    """The best setting that the run could use, each being judged by its worst result."""

    def badness(quality: Quality) -> tuple[bool, float]:
        return not quality.passed, quality.change.high

    fitting = [each for each in known if each.speaks_for(timed)]
    worst = [max((q for q in fitting if q.setting == e.setting), key=badness) for e in fitting]
    return min(worst, key=badness, default=None)


def _setting(stored: dict[str, Any]) -> dict[str, Any]:
    return {name: stored[name] for name in ("config", "plan", "search") if stored.get(name)}
