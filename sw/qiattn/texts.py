"""Text for models to read: a short story for when none is given, and parts of a long one."""

from pathlib import Path

STORY_FILE = Path(__file__).with_name("story.txt")
STORY = STORY_FILE.read_text("utf-8").strip()

# Up to this many characters, a text is taken whole. Few tokens have over this many.
_LONGEST_WHOLE, _CHARACTERS_PER_TOKEN = 1 << 21, 16
_EXCERPTS = 16


def thinned(text: str, tokens: int) -> str:
    """Excerpts from all through a text that holds far more than ``tokens``, or else all of it.

    Tokenising takes over a hundred bytes for each character.
    """
    kept = max(_LONGEST_WHOLE, _CHARACTERS_PER_TOKEN * tokens)
    if len(text) <= kept:
        return text
    starts = (len(text) * number // _EXCERPTS for number in range(_EXCERPTS))
    return "\n".join(text[start : start + kept // _EXCERPTS] for start in starts)
