"""What the testbed's tests share."""

from types import SimpleNamespace

import pytest


@pytest.fixture
def calls(monkeypatch):
    """How many tokens each greedy step or prefill was fed, and each search's level and context."""
    from qiattn.testbed import decoding
    from qiattn.torch.attention import searching

    seen = SimpleNamespace(fed=[], searched=[])
    real_step, real_search = decoding.step, searching.search_step

    def step(model, ids, cache=None):
        seen.fed.append(ids.shape[1])
        return real_step(model, ids, cache)

    def search_step(call, pages, heads, level, stop, *more, **options):
        seen.searched.append((level, stop))
        return real_search(call, pages, heads, level, stop, *more, **options)

    monkeypatch.setattr(decoding, "step", step)
    monkeypatch.setattr(searching, "search_step", search_step)
    return seen
