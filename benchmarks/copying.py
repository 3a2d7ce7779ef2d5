"""Whether a model that searches still copies a passage from far back. Every figure is measured.

Each window of TEXT ends with a passage from near its start, and only that repeat is scored. Exits
with 1 if the search is clearly worse than exact attention.
"""

import sys
from pathlib import Path

import click

from qiattn import Config, Search
from qiattn.quality.evaluate import evaluate
from qiattn.quality.windows import cut_windows, read_corpus
from qiattn.torch.huggingface.language_model import LanguageModel

_PASSAGE = 256


@click.command(help=__doc__)
@click.argument("text", type=Path)
@click.option("--model", "name", default="HuggingFaceTB/SmolLM2-135M", show_default=True)
@click.option("--windows", default=4, show_default=True)
def main(text: Path, name: str, windows: int) -> None:
    loaded, missed = LanguageModel(name), False
    for context in (4096, 8192):
        ids = cut_windows(loaded, read_corpus(text), context, windows, least=windows)
        ids[:, -_PASSAGE:] = ids[:, context // 8 :][:, :_PASSAGE].clone()
        # Plain softmax, so that the change is the search's alone.
        options = {"search": Search(), "scored": _PASSAGE, "brief": True}
        found = evaluate(loaded.model, ids, Config(iterations=0), **options)
        result = found.comparison
        click.echo(
            f"{context} tokens: perplexity {result.perplexity:.3f}, exact {result.baseline:.3f}: "
            f"{result}, with {found.fetched_share:.1%} fetched"
        )
        missed |= result.interval[0] > 0
    sys.exit(missed)


if __name__ == "__main__":
    main()
