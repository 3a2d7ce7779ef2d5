"""What is asked of a model, and how soon it must answer."""

from pathlib import Path
from typing import Any

import attrs
import tomllib

from qiattn.errors import InputError
from qiattn.files import read_text
from qiattn.search import PAGE

#: What the limit applies to. Each counts the time that a request waits.
MEASURES = ("per_token", "first_token", "request")
MAX_TOKENS, MAX_BATCH = 1 << 20, 1024
#: Requests with longer prompts than this share one prefill, and have only their last tokens anew.
LONGEST_SHORT_PROMPT, OWN_TOKENS = 1024, 16
#: The first new token comes from the prompt. Of the decode steps after it, one then fills a page.
LONG_NEW_TOKENS = PAGE + 1
_MAX_FILE_BYTES = 1 << 20


def _within(low: float, high: float, *kinds: type) -> Any:
    def check(_: object, field: Any, value: Any) -> None:
        if type(value) not in kinds or not low <= value <= high:
            kind = "a number" if float in kinds else "a whole number"
            raise InputError(f"{field.name} must be {kind} from {low:g} to {high:g}, not {value!r}")

    return check


def _measure(value: object) -> str:
    if (name := plain_key(str(value))) not in MEASURES:
        raise InputError(f"measure must be one of {', '.join(MEASURES)}, not {value!r}")
    return name


@attrs.frozen(kw_only=True)
class Workload:
    """A kind of request, and its service-level objective.

    Attributes:
        limit_ms: a request whose measure is above this is a violation.
        allowed_percent: of requests that may be.
        measure: ``per_token`` is a request's whole latency over its new tokens.
    """

    name: str = attrs.field(converter=str)
    limit_ms: float = attrs.field(validator=_within(1e-6, 1e9, int, float))
    allowed_percent: float = attrs.field(validator=_within(0, 100, int, float))
    prompt_tokens: int = attrs.field(default=128, validator=_within(1, MAX_TOKENS, int))
    new_tokens: int = attrs.field(default=32, validator=_within(1, MAX_TOKENS, int))
    batch: int = attrs.field(default=1, validator=_within(1, MAX_BATCH, int))
    measure: str = attrs.field(default="per_token", converter=_measure)

    @property
    def shared_tokens(self) -> int:
        """The start of a long prompt, which is prefilled once and is in no request's time.

        A limit on the first token or the whole request is about the prefill, so none is shared.
        """
        is_shared = self.prompt_tokens > LONGEST_SHORT_PROMPT and self.measure == "per_token"
        return self.prompt_tokens - OWN_TOKENS if is_shared else 0

    def latency(self, wait_s: float, first_token_s: float, total_s: float) -> float:
        """What the limit is held against, in seconds."""
        if self.measure == "first_token":
            return wait_s + first_token_s
        return (wait_s + total_s) / (1 if self.measure == "request" else self.new_tokens)


def plain_key(text: str) -> str:
    """A name in a file, however it was spelt."""
    return text.strip().lower().replace("-", "_").replace(" ", "_")


def plain_keys(table: dict[str, Any]) -> dict[str, Any]:
    """A file's table, however its keys were spelt."""
    keyed = {plain_key(key): value for key, value in table.items()}
    if len(keyed) < len(table):
        raise InputError("a key is given twice, in different spellings")
    return keyed


#: The limits and the allowed violations are the paper's. It gives no sizes: those are ours.
PRESETS = {
    name: Workload(name=name, limit_ms=limit, allowed_percent=allowed, prompt_tokens=prompt)
    for name, limit, allowed, prompt in (
        ("dialogue", 50, 2, 128),
        ("code", 100, 3, 256),
        ("summarisation", 200, 5, 768),
        ("long-form-qa", 500, 8, 992),
    )
}
# The paper has no limit for a long context, so these take its most lenient.
PRESETS |= {
    name: attrs.evolve(
        PRESETS["long-form-qa"], name=name, prompt_tokens=prompt, new_tokens=LONG_NEW_TOKENS
    )
    for name, prompt in (("long-4k", 4000), ("long-8k", 8000), ("long-16k", 16000))
}


def load_workload(name: str) -> Workload:
    """A preset, or a TOML file whose keys are :class:`Workload`'s."""
    if name.lower() in PRESETS:
        return PRESETS[name.lower()]
    path = Path(name)
    if not path.is_file():
        raise InputError(f"{name!r} is no file, and none of the presets: {', '.join(PRESETS)}")
    text = read_text(path, _MAX_FILE_BYTES)
    try:
        table = tomllib.loads(text)
        if len(table) == 1 and isinstance(inner := next(iter(table.values())), dict):
            table = inner  # all under one heading
        values, fields = plain_keys(table), attrs.fields_dict(Workload)
        if unknown := sorted(values.keys() - fields.keys()):
            raise InputError(f"{unknown[0]} is not one of the keys {', '.join(fields)}")
        if missing := sorted({"limit_ms", "allowed_percent"} - values.keys()):
            raise InputError(f"{missing[0]} is missing")
        values.setdefault("name", path.stem)
        return Workload(**values)
    except ValueError as error:
        raise InputError(f"{path}: {error}") from error
