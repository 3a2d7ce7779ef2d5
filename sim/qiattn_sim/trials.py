"""Valid tiles for the engine, each with what the model makes of it. Every check draws on these."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from qiattn import Config, Search, open_backend, tile
from qiattn.backends.engine import Engine
from qiattn.backends.engine_cache import EngineCache
from qiattn.diagnostics.stimulus import random_config
from qiattn.engine import formats as f
from qiattn.engine import model, tiles
from qiattn.engine.layout import BEAT, BLOCK
from qiattn.engine.tiles import Kind
from qiattn.search import PAGE

#: A cache starts below this address, and has noise on both sides.
MARGIN = 1 << 13

#: Characters that a cache's numbers can have. :func:`_numbers` says what each is.
DATA = ("usual", "huge", "flat", "constant", "wild", "doubtful", "saturating")

#: Ways to place the fetched tokens, from each token's number and the count of tokens.
PLACINGS: dict[str, Callable[[np.ndarray, int], np.ndarray]] = {
    "none": lambda token, count: token < 0,
    "first": lambda token, count: token < count // 8,
    "last": lambda token, count: token >= count - PAGE - count // 8,
    "first half": lambda token, count: token < count // 2,
    "last half": lambda token, count: token >= count // 2,
    "clustered": lambda token, count: abs(token - count // 2) < count // 32,
    "one in a page": lambda token, count: token % PAGE == PAGE - 1,
    "alternate pages": lambda token, count: token // PAGE % 2 == 0,
    "all": lambda token, count: token >= 0,
    "a tenth": lambda token, count: np.random.default_rng(count).random(count) < 0.1,
}


class Scene(NamedTuple):
    """A cache, and a step over it.

    Attributes:
        tokens, width, heads, group, level: the step's.
        data: one of ``DATA``, or one of ``PLACINGS`` for a step that fetches just those tokens.
        configs: repeated over the query heads. By default each head has a random one.
        new: the tokens that come in the step's own tile.
        spare: capacity beyond the tokens.
    """

    tokens: int
    width: int = 64
    heads: int = 1
    group: int = 1
    level: float = 2.0
    data: str = "usual"
    configs: tuple[Config, ...] = ()
    new: int = 1
    spare: int = 0


class Trial(NamedTuple):
    """A request, and all that must come of it.

    Attributes:
        request, reply: 16-bit words.
        before, after: the cache's bytes.
        fetched: for each key/value head of a step, whether each token is fetched.
    """

    request: np.ndarray
    reply: np.ndarray
    before: np.ndarray
    after: np.ndarray
    fetched: list[np.ndarray]

    @property
    def header(self) -> dict[str, int]:
        """The request's fields."""
        return tiles.HEADER.decode(tile.header_of(self.request.data.cast("B")))

    @property
    def span(self) -> slice:
        """The cache's addresses."""
        base = self.header["base"]
        return slice(base, base + len(self.before))


class Trials(NamedTuple):
    """A scene's tiles. A step is sent again for as long as it saturates."""

    stores: list[Trial]
    steps: list[Trial]
    load: Trial


def noise(rng: np.random.Generator, size: int) -> np.ndarray:
    """Random signed bytes."""
    return np.frombuffer(rng.bytes(size), np.int8).copy()


def play(scene: Scene, rng: np.random.Generator) -> Trials:
    """Fill a cache that starts as noise, attend to it, and load a part of it."""
    keys, values, queries = _numbers(scene, rng)
    configs = scene.configs or tuple(random_config(rng) for _ in queries)
    recorder, old = _Recorder(rng), max(scene.tokens - scene.new, 0)
    backend = open_backend("model")
    backend.engine = recorder
    sizes = scene.heads, scene.width, min(scene.tokens + scene.spare, f.MOST_TOKENS)
    with _OnePiece(backend, *sizes) as cache:
        cache.append(keys[:, :old], values[:, :old])
        cache.append(keys[:, old:], values[:, old:])
        stored = len(recorder.trials)
        cache.attend(queries, (configs * len(queries))[: len(queries)], Search(scene.level))
    stores, steps = recorder.trials[:stored], recorder.trials[stored:]
    blocks = len(steps[-1].after) // BLOCK
    length = round(min(blocks, 1000) ** rng.random())
    start = int(rng.integers(blocks - length + 1))
    return Trials(stores, steps, load(steps[-1], start * BLOCK, length * BLOCK))


def load(earlier: Trial, offset: int, size: int) -> Trial:
    """A load of some bytes from the cache that ``earlier`` left."""
    descriptor = tiles.beat(tiles.DESCRIPTOR, offset=offset, beats=size // BEAT)
    return _modelled(tiles.pack(Kind.LOAD, [], descriptor, **_cache_of(earlier)), earlier.after)


def store(earlier: Trial, offsets: Sequence[int], size: int, rng: np.random.Generator) -> Trial:
    """A store of ``size`` random bytes at each offset of that cache."""
    writes = tiles.Writes(np.array(offsets), noise(rng, len(offsets) * size).reshape(-1, size))
    return _modelled(tiles.pack(Kind.STORE, [writes], b"", **_cache_of(earlier)), earlier.after)


def without_writes(step: Trial) -> Trial:
    """The same step again, once its writes have been made."""
    fields = {name: value for name, value in step.header.items() if name not in ("kind", "writes")}
    words = fields["heads"] * fields["group"] * (fields["width"] + tiles.LANES)
    request = tiles.pack(Kind.STEP, [], step.request[-words:].tobytes(), **fields)
    return step._replace(request=request, before=step.after)


def random_scene(rng: np.random.Generator) -> Scene:
    """Any shape, with short contexts and those near a page's edge the most likely."""
    tokens = round(f.MOST_TOKENS ** (rng.random() ** 1.3))
    if rng.random() < 0.4:
        tokens = min(PAGE * (tokens // PAGE + 1) + int(rng.integers(-1, 3)), f.MOST_TOKENS)
    return Scene(
        tokens,
        width=int(rng.choice(f.WIDTHS)),
        heads=int(rng.choice([1, 1, 2, 3, 7] if tokens < 1000 else [1, 1, 2])),
        group=int(rng.integers(f.MOST_GROUP)) + 1,
        level=float(rng.choice([0, 2, 2, 10 ** rng.uniform(-3, 4)])),
        data=str(rng.choice([*DATA, *DATA, *PLACINGS])),
        new=int(rng.choice([0, 1, 1, 1, 5, PAGE])),
        spare=int(rng.choice([0, 1, 200])),
    )


def _cache_of(trial: Trial) -> dict[str, int]:
    return {name: trial.header[name] for name in ("base", "size", "capacity", "width")}


def _modelled(request: np.ndarray, before: np.ndarray) -> Trial:
    after = before.copy()
    reply, fetched = model.answer(request, after)
    return Trial(request, reply, before, after, fetched)


class _Recorder(Engine[None]):
    """The model, for one cache, which must fit in one piece. It starts as noise."""

    def __init__(self, rng: np.random.Generator) -> None:
        super().__init__()
        self.trials: list[Trial] = []
        self._rng = rng

    def _obtain(self, sizes: Sequence[int]) -> list[None]:
        (size,) = sizes
        self._cache = noise(self._rng, size)
        self._base = BLOCK * int(self._rng.integers(1, MARGIN // BLOCK))
        return [None]

    def _release(self, pieces: list[None]) -> None:
        """Its trials keep the bytes."""

    def _answer(self, requests: list[tuple[None, np.ndarray]]) -> list[np.ndarray]:
        for _, words in requests:
            request = tiles.placed(words, self._base, len(self._cache))
            self.trials.append(_modelled(request, self._cache))
            self._cache = self.trials[-1].after
        return [trial.reply for trial in self.trials[-len(requests) :]]


class _OnePiece(EngineCache):
    piece_bytes = 1 << 30


def _numbers(scene: Scene, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    """``[heads, tokens, width]`` keys and values, and ``[query heads, width]`` queries."""
    keys, values = rng.standard_normal((2, scene.heads, scene.tokens, scene.width), np.float32)
    queries = 3 * rng.standard_normal((scene.heads * scene.group, scene.width), np.float32)
    token = np.arange(scene.tokens)
    match scene.data:
        case "usual":
            keys += 2 * rng.standard_normal(scene.width, np.float32)
            values *= 2 ** rng.uniform(-3, 3, (scene.tokens, 1))
        case "huge":
            keys, values = (np.clip(30_000 * x, -f.LARGEST, f.LARGEST) for x in (keys, values))
            queries /= 30_000
        case "flat":
            keys, values = 1e-4 * keys, 1e-6 * values
        case "constant":
            keys, values = (np.repeat(each[:, :1], scene.tokens, 1) for each in (keys, values))
        case "wild":
            # One token, which no query wants, stretches the range of every other page.
            queries, keys[:, token % (2 * PAGE) == 9] = np.abs(queries), -150
        case "doubtful":
            keys *= rng.uniform(1, 4, len(token) // PAGE + 1)[token // PAGE, None]
        case "saturating":
            queries *= 10 ** rng.uniform(2.5, 5)
        case placing:
            keys, queries = 0.01 * keys, np.zeros_like(queries)
            keys[:, PLACINGS[placing](token, scene.tokens) | (token == 0), 0] = 16
            queries[:, 0] = scene.width**0.5
    return keys, values, queries
