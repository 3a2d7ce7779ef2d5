"""A generated needle-in-a-haystack task, and a retriever for its passages."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from qiattn.errors import InputError

RETRIEVED = 3
_COLOURS = ("red", "blue", "green", "black", "white", "yellow", "brown", "grey")
_THINGS = ("door", "gate", "safe", "chest", "locker", "vault", "cabinet", "drawer")
_FILLER = (
    ("A farmer", "The teacher", "Our neighbour", "A sailor", "The baker", "An old friend"),
    ("walked past", "wrote about", "painted", "asked about", "remembered", "went to see"),
    ("the river", "the market", "a small village", "the harbour", "an orchard", "the hills"),
    ("in spring", "after lunch", "last year", "at dawn", "on Sunday", "in the rain"),
)
#: How many other codes there are, and how many of the needle's two words each one's name shares.
_DISTRACTORS = {"easy": (0, 0), "medium": (4, 0), "hard": (6, 1)}


class Task(NamedTuple):
    """Passages, one of which is the needle. The answer is what should follow the question."""

    passages: list[str]
    needle: str
    question: str
    answer: str

    def prompt(self, passages: list[str]) -> str:
        """These passages, and then the question."""
        return f"{' '.join(passages)}\n{self.question}"


def make_tasks(
    number: int, difficulty: str, context: int, count: Callable[[str], int], questions: int = 1
) -> list[Task]:
    """Tasks on one haystack, each of up to ``context`` tokens, answer included.

    The number fixes the needles. Further questions ask for the distractors, and then for codes
    that are added for them.
    """
    rng = np.random.default_rng(number)
    names = list(itertools.product(_COLOURS, _THINGS))
    wanted, *others = (names[each] for each in rng.permutation(len(names)))
    codes = rng.choice(np.arange(100, 1000), len(names), replace=False)
    distractors, shared = _DISTRACTORS[difficulty]
    hidden = [wanted, *[n for n in others if len(set(n) & set(wanted)) == shared][:distractors]]
    hidden += [name for name in others if name not in hidden][: max(questions - len(hidden), 0)]
    tasks = [_task(" ".join(name), code) for name, code in zip(hidden, codes, strict=False)]
    passages, tasks = [task.needle for task in tasks], tasks[:questions]
    if (room := context - max(count(task.prompt(passages) + task.answer) for task in tasks)) < 0:
        raise InputError(f"a {difficulty} task needs a context of {context - room}, not {context}")
    while True:
        filler = " ".join(words[rng.integers(len(words))] for words in _FILLER) + "."
        if (room := room - count(f" {filler}")) < 0:
            shuffled = [passages[index] for index in rng.permutation(len(passages))]
            return [task._replace(passages=shuffled) for task in tasks]
        passages.append(filler)


def retrieve(passages: list[str], question: str) -> list[str]:
    """The passages that share the rarest words with the question, in their own order."""
    asked = _words(question)
    matches = [_words(passage) & asked for passage in passages]
    holders = Counter(itertools.chain(*matches))
    scores = [math.fsum(math.log1p(len(passages) / holders[w]) for w in each) for each in matches]
    best = sorted(range(len(passages)), key=lambda index: -scores[index])[:RETRIEVED]
    return [passages[index] for index in sorted(best)]


def _task(name: str, code: int) -> Task:
    start = f"The code of the {name} is"
    question = f"Question: What is the code of the {name}?\nAnswer: {start}"
    return Task([], f"{start} {code}.", question, f" {code}")


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.lower()))
