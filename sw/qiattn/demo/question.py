"""Asks a language model about a long text, with every decode step in the simulated engine."""

import bisect
import re
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import attrs
import torch

from qiattn.config import Config
from qiattn.demo.checked import CLOCK_MHZ, MEMORY_MB_S, CheckedBackend, fetched_share
from qiattn.demo.picture import save_fetched
from qiattn.engine.latency import BYTES_PER_CYCLE
from qiattn.progress import notice, progress
from qiattn.search import Search
from qiattn.torch.huggingface.language_model import LanguageModel, step
from qiattn.torch.huggingface.switch import enabled
from qiattn_sim import build
from qiattn_sim.engine import RtlEngine

TEXT = Path(__file__).with_name("island.txt").read_text("utf-8").strip()
SECRET = "7294"
FACT = f"The combination of the office safe is {SECRET}."
QUESTION = "Question: What is the combination of the office safe?"
ANSWER_START = "Answer: The combination of the office safe is"

_MOST_NEW_TOKENS = 8
# The fact follows this share of the sentences.
_FACT_DEPTH = 1 / 8
# How `enable` warns that a layer's steps do not reach the backend.
_NOT_SERVED = ".* (decodes on the host|reads its whole cache)"


class Prompt(NamedTuple):
    """Its token ids, and the positions of the fact's."""

    ids: list[int]
    fact: range


@attrs.frozen(kw_only=True)
class Answer:
    """What the model said, and what its steps took for each token. The upload is left out."""

    context: int
    fact: str
    fact_at: int
    question: str
    text: str
    is_right: bool
    steps: int
    fetched_share: float
    bytes_read: float
    cycles: float
    dense_bytes: float
    dense_cycles: float
    clock_mhz: float = CLOCK_MHZ
    memory_mb_s: float = MEMORY_MB_S
    picture: str


@attrs.frozen(kw_only=True)
class EngineReport:
    """All that the demo's second part prints: an answer, or else why it was skipped."""

    answer: Answer | None
    skipped: str | None
    replies_checked: int
    replies_differing: int


def start_compiling() -> None:
    """Compile the engine in a thread, if it is not compiled yet.

    Its first use waits for this build's lock. If the build failed, that use tries again and
    reports the error, so the outcome is not needed here.
    """
    pool = ThreadPoolExecutor(1)
    pool.submit(build.library, build.ENGINE)
    pool.shutdown(wait=False)


def make_prompt(language_model: LanguageModel, most_tokens: int) -> Prompt:
    """As many of the text's sentences as fit, with the fact among them, and then the question."""
    sentences = re.split(r"(?<=\.)(?=\s)", TEXT)

    def with_sentences(count: int) -> Prompt:
        early = int(count * _FACT_DEPTH)
        before, after = "".join(sentences[:early]), "".join(sentences[early:count])
        parts = (before, f" {FACT}", f"{after}\n\n{QUESTION}\n{ANSWER_START}")
        start, stop, ids = (language_model.token_ids("".join(parts[:n])) for n in (1, 2, 3))
        return Prompt(ids, range(len(start), len(stop)))

    counts = range(1, len(sentences) + 1)
    fitting = bisect.bisect(counts, most_tokens, key=lambda count: len(with_sentences(count).ids))
    return with_sentences(fitting)


def ask(language_model: LanguageModel, *, context: int, picture: Path) -> EngineReport:
    """Answer the question within ``context`` tokens, and draw which of them were fetched."""
    context = min(context, language_model.context or context)
    prompt = make_prompt(language_model, context - _MOST_NEW_TOKENS)
    answer = skipped = None
    with CheckedBackend(RtlEngine()) as backend, warnings.catch_warnings():
        warnings.filterwarnings("error", _NOT_SERVED, UserWarning)
        try:
            new_ids = _decode(language_model, prompt, backend)
        except UserWarning as warning:
            skipped = str(warning)
        else:
            answer = _answer(language_model, prompt, new_ids, backend, picture)
    return EngineReport(
        answer=answer,
        skipped=skipped,
        replies_checked=backend.engine.replies,
        replies_differing=backend.engine.replies_differing,
    )


@torch.no_grad()
def _decode(language_model: LanguageModel, prompt: Prompt, backend: CheckedBackend) -> list[int]:
    """The likeliest tokens, up to the end of a sentence.

    The prompt's last token is kept out of the prefill, so that even the first new token comes from
    a step in the engine.
    """
    model, tokenizer = language_model.model, language_model.tokenizer
    # Without the backend, so that this does not wait for the engine to be compiled.
    with notice(f"Reading {len(prompt.ids):,} tokens on the host"), enabled(model, Config()):
        cache: Any = step(model, torch.tensor([prompt.ids[:-1]]))[1]

    ids = prompt.ids[-1:]
    with enabled(model, Config(), backend, Search()):
        for number in range(1, _MOST_NEW_TOKENS + 1):
            title = f"engine, step {number}" if number > 1 else "engine, upload and step 1"
            with progress(desc=title, total=model.config.num_hidden_layers, unit="layer") as bar:
                backend.engine.on_step = bar.update
                logits, cache = step(model, torch.tensor([ids[-1:]]), cache)
            ids.append(int(logits.argmax()))
            if ids[-1] == tokenizer.eos_token_id or re.search(r"[.\n]", tokenizer.decode(ids[-1])):
                break
        # Leaving the block would read a live cache back from the engine, which is slow to simulate.
        del cache
    return ids[1:]


def _answer(
    language_model: LanguageModel,
    prompt: Prompt,
    new_ids: list[int],
    backend: CheckedBackend,
    picture: Path,
) -> Answer:
    steps, count = backend.engine.steps, len(new_ids)
    whole = language_model.tokenizer.decode(prompt.ids + new_ids, skip_special_tokens=True)
    text = whole.rpartition(QUESTION)[2].strip()
    dense_bytes = backend.dense_bytes(steps) / count
    fact = [language_model.tokenizer.decode(prompt.ids[at]) for at in prompt.fact]
    save_fetched(picture, language_model.name, steps, prompt.fact.start, fact)
    return Answer(
        context=len(prompt.ids),
        fact=FACT,
        fact_at=prompt.fact.start,
        question=QUESTION,
        text=text,
        is_right=SECRET in text,
        steps=count,
        fetched_share=fetched_share(steps),
        bytes_read=sum(each.bytes_read for each in steps) / count,
        cycles=sum(each.cycles for each in steps) / count,
        dense_bytes=dense_bytes,
        dense_cycles=dense_bytes / BYTES_PER_CYCLE,
        picture=str(picture),
    )
