"""Runs a language model on the demo's text, with every attention row checked."""

from collections.abc import Callable
from importlib import resources
from pathlib import Path
from typing import TypeVar

import attrs
import numpy as np
from tqdm import tqdm

from qiattn.backends import Backend, Result
from qiattn.config import Config
from qiattn.demo.picture import MostChangedHead
from qiattn.torch.capture import Observer, Tap
from qiattn.torch.language_model import LanguageModel
from qiattn.torch.switch import enabled

TEXT = resources.files("qiattn.demo").joinpath("text.txt").read_text("utf-8").strip()

_T = TypeVar("_T")


@attrs.define(kw_only=True)
class Stage:
    """What the core did during one run of the model."""

    rows: int = 0
    rows_amplified: int = 0
    rows_differing: int = 0
    logits: int = 0
    cycles: int = 0


@attrs.frozen(kw_only=True)
class Report:
    """All that the demo prints."""

    model: str
    tokens: int
    text_ending: str
    continuation: str
    softmax_perplexity: float
    default_perplexity: float
    paper_perplexity: float
    default: Stage
    paper: Stage
    generation: Stage
    rows_checked: int
    rows_differing: int
    picture: str


def run_demo(
    name: str, core: Backend, golden: Backend, *, picture: Path, new_tokens: int
) -> Report:
    """Score and continue the text with attention on ``core``, comparing it with ``golden``."""
    language_model = LanguageModel(name)
    tokens = language_model.encode(TEXT, room=new_tokens).shape[1]
    sizes = language_model.model.config
    rows_per_token = sizes.num_hidden_layers * sizes.num_attention_heads

    def run(
        title: str, config: Config, queries: int, work: Callable[[], _T], *observers: Observer
    ) -> tuple[_T, Stage]:
        stage = Stage()
        before = core.counters()
        with tqdm(desc=title, total=rows_per_token * queries, unit="row", mininterval=1) as bar:

            def check(rows: np.ndarray, config: Config, result: Result) -> None:
                stage.rows += len(rows)
                stage.rows_amplified += int(np.count_nonzero(result.steps))
                stage.rows_differing += _differing(result, golden.run_with_status(rows, config))
                bar.update(len(rows))

            with enabled(language_model.model, config, Tap(core, check, *observers)):
                outcome = work()
        stage.logits = core.counters().elements - before.elements
        stage.cycles = core.counters().cycles - before.cycles
        return outcome, stage

    def score() -> float:
        return language_model.perplexity(TEXT)

    def write() -> str:
        return language_model.generate(TEXT, new_tokens).text

    head = MostChangedHead()
    default_perplexity, default = run("default setting", Config(), tokens, score, head.observe)
    paper_perplexity, paper = run("paper's setting", Config.paper(), tokens, score)
    continuation, generation = run("continuation   ", Config(), tokens + new_tokens - 1, write)
    head.save(picture, name)
    stages = (default, paper, generation)
    return Report(
        model=name,
        tokens=tokens,
        text_ending=TEXT.rpartition(". ")[2],
        continuation=continuation,
        softmax_perplexity=score(),
        default_perplexity=default_perplexity,
        paper_perplexity=paper_perplexity,
        default=default,
        paper=paper,
        generation=generation,
        rows_checked=sum(stage.rows for stage in stages),
        rows_differing=sum(stage.rows_differing for stage in stages),
        picture=str(picture),
    )


def _differing(result: Result, expected: Result) -> int:
    """Rows with any different bit, or a different number of steps."""
    bits_differ = result.probs.view(np.uint16) != expected.probs.view(np.uint16)
    return int(np.count_nonzero(bits_differ.any(axis=1) | (result.steps != expected.steps)))
