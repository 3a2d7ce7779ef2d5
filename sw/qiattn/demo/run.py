"""Runs a language model on the demo's text, with every attention row checked."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import attrs
import numpy as np
import torch

from qiattn.backends import Backend, Result
from qiattn.backends.tap import Observer, Tap
from qiattn.config import Config
from qiattn.demo.picture import MostChangedHead
from qiattn.progress import progress
from qiattn.quality.windows import losses
from qiattn.texts import STORY
from qiattn.torch.huggingface.language_model import LanguageModel
from qiattn.torch.huggingface.switch import enabled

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
    """All that the demo's first part prints."""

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
    language_model: LanguageModel, core: Backend, golden: Backend, *, picture: Path, new_tokens: int
) -> Report:
    """Score and continue the text with attention on ``core``, comparing it with ``golden``."""
    ids = language_model.encode(STORY, room=new_tokens)
    tokens, sizes = ids.shape[1], language_model.model.config
    rows_per_token = sizes.num_hidden_layers * sizes.num_attention_heads

    def run(
        title: str, config: Config, queries: int, work: Callable[[], _T], *observers: Observer
    ) -> tuple[_T, Stage]:
        stage = Stage()
        before = core.counters()
        with progress(desc=title, total=rows_per_token * queries, unit="row") as bar:

            def check(rows: np.ndarray, config: Config, result: Result) -> None:
                stage.rows += len(rows)
                stage.rows_amplified += int(np.count_nonzero(result.steps))
                stage.rows_differing += result.rows_unlike(golden.run_with_status(rows, config))
                bar.update(len(rows))

            with enabled(language_model.model, config, Tap(core, check, *observers)):
                outcome = work()
        stage.logits = core.counters().elements - before.elements
        stage.cycles = core.counters().cycles - before.cycles
        return outcome, stage

    @torch.no_grad()
    def score() -> float:
        return float(losses(language_model.model, ids).exp())

    def write() -> str:
        return language_model.generate(STORY, new_tokens).text

    head = MostChangedHead()
    default_perplexity, default = run("default setting", Config(), tokens, score, head.observe)
    paper_perplexity, paper = run("paper's setting", Config.paper(), tokens, score)
    continuation, generation = run("continuation   ", Config(), tokens + new_tokens - 1, write)
    head.save(picture, language_model.name)
    stages = (default, paper, generation)
    return Report(
        model=language_model.name,
        tokens=tokens,
        text_ending=STORY.rpartition(". ")[2],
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
