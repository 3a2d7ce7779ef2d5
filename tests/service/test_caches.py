"""Caches behind a server: whose they are, when they end, and what they cost the link."""

import gc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from qiattn import Config, DeviceError, InputError, Search, open_backend
from qiattn.backends.cache import attend_all
from qiattn.backends.engine import Request
from qiattn.engine import tiles
from qiattn.engine.layout import BEAT, Layout
from qiattn.service import protocol
from qiattn.service.protocol import Kind

SIZES = {"heads": 2, "width": 64, "capacity": 640}
CACHE_BYTES = 2 * Layout(64).head_bytes(640)
KEYS, VALUES = np.random.default_rng(0).standard_normal((2, 2, 200, 64), np.float32)
QUERIES = 3 * KEYS[:, 17]


def filled(backend):
    cache = backend.open_cache(**SIZES)
    cache.append(KEYS, VALUES)
    return cache


EXPECTED = filled(open_backend("model")).attend(QUERIES)


@pytest.fixture
def frames(monkeypatch):
    """The size of each message that either end makes."""
    sizes, encode = [], protocol.encode

    def record(*given, **times):
        sizes.append(len(frame := encode(*given, **times)))
        return frame

    monkeypatch.setattr(protocol, "encode", record)
    return sizes


def test_a_batchs_step_is_one_request_and_one_reply(serve, connect, frames):
    client = connect(serve("model").address)
    caches = [filled(client) for _ in range(5)]
    frames.clear()
    found = attend_all(caches, [QUERIES] * 5, Config(), Search())
    assert len(frames) == 2
    assert_array_equal(found, [EXPECTED] * 5)


def test_a_token_of_tinyllamas_takes_the_same_bytes_at_any_context(serve, connect, frames):
    layers, rng = 22, np.random.default_rng(0)
    cache = connect(serve("model").address).open_cache(heads=4, width=64, capacity=4096)

    def bytes_for_a_token(context):
        cache.append(*rng.standard_normal((2, 4, context - cache.length, 64)))
        frames.clear()
        for _ in range(64):  # one of these closes a page
            cache.append(*rng.standard_normal((2, 4, 1, 64)))
            cache.attend(rng.standard_normal((32, 64)))
        return layers * sum(frames) / 64

    assert bytes_for_a_token(128) == bytes_for_a_token(2048) < 250_000


def test_one_that_does_not_fit_is_refused_with_the_figures(serve, connect):
    client = connect(serve("model", cache_bytes=CACHE_BYTES + 1000).address)
    with filled(client) as cache:
        needs = f"needs {CACHE_BYTES:,} bytes, and 1,000 are free.* --cache-memory"
        with pytest.raises(InputError, match=needs):
            client.open_cache(**SIZES)
        assert_array_equal(cache.attend(QUERIES), EXPECTED)
    client.open_cache(**SIZES)


@pytest.mark.parametrize("how", ["closed", "dropped", "client closed", "client died"])
def test_its_memory_is_freed(serve, connect, until, how):
    running = serve("model")
    client = connect(running.address)
    cache, held = filled(client), running.backend.engine._held
    assert held
    if how == "closed":
        cache.close()
    elif how == "dropped":
        del cache
        gc.collect()
    elif how == "client closed":
        client.close()
    else:
        client._link._channel._socket.close()
    until(lambda: not held)


def load(client, piece):
    descriptor = tiles.beat(tiles.DESCRIPTOR, offset=0, beats=CACHE_BYTES // BEAT)
    words = tiles.pack(tiles.Kind.LOAD, [], descriptor, capacity=640, width=64)
    client.send(Kind.ENGINE, 1, *protocol.encode_tiles([Request(piece, words)]))
    return client.receive()


def allocate(client):
    client.send(Kind.ALLOCATE, 1, protocol.encode_numbers([CACHE_BYTES]))
    return protocol.decode_numbers(client.receive().body)[0]


def test_no_client_can_read_or_free_anothers(serve, connect, raw):
    running = serve("model")
    cache, stranger = filled(connect(running.address)), raw(running.address)
    (piece,) = running.backend.engine._held
    assert bytes(load(stranger, piece).body) == b"this client has no such cache"
    stranger.send(Kind.FREE, 1, protocol.encode_numbers([piece]))
    stranger.receive()
    assert_array_equal(cache.attend(QUERIES), EXPECTED)


@pytest.mark.parametrize("name", ["model", "rtl", "rtos"])
def test_no_client_can_read_what_an_earlier_one_left(serve, connect, raw, name):
    running = serve(name)
    filled(connect(running.address, timeout=500)).close()
    later = raw(running.address)
    ((_, words),) = protocol.decode_tiles(load(later, allocate(later)).body)
    assert (words.nbytes, words.any()) == (CACHE_BYTES + BEAT, False)


def test_after_a_restart_an_old_handle_raises_and_a_new_one_works(serve, connect, until):
    old = serve("model")
    client = connect(old.address)
    stale = filled(client)
    old.stop()
    serve("model", port=old.port)
    until(lambda: not client._link.settle())
    fresh = filled(client)  # the new server gives it the same name
    with pytest.raises(DeviceError, match=r"the cache is gone, .* a restart of the server"):
        stale.attend(QUERIES)
    stale.close()
    assert_array_equal(fresh.attend(QUERIES), EXPECTED)


def test_a_step_whose_reply_is_an_error_can_be_repeated(serve, connect, monkeypatch):
    running = serve("model")
    engine, cache = running.backend.engine, connect(running.address).open_cache(**SIZES)
    cache.append(KEYS[:, :190], VALUES[:, :190])
    cache.append(KEYS[:, 190:], VALUES[:, 190:])  # these travel with the step

    def carry_out_and_fail(requests, answer=engine.answer):
        answer(requests)
        raise DeviceError("the DMA hung")

    with monkeypatch.context() as patch:
        patch.setattr(engine, "answer", carry_out_and_fail)
        with pytest.raises(DeviceError, match="the DMA hung"):
            cache.attend(QUERIES)
    assert_array_equal(cache.attend(QUERIES), EXPECTED)


@pytest.mark.parametrize(
    ("kind", "body", "cause"),
    [
        (Kind.ALLOCATE, b"odd", "not a list of 64-bit numbers"),
        (Kind.ALLOCATE, protocol.encode_numbers([128]), "a piece must be"),
        (Kind.ALLOCATE, protocol.encode_numbers([1 << 24] * 100), "--cache-memory"),
        (Kind.ENGINE, bytes(20), "do not add up"),
    ],
)
def test_a_malformed_request_is_named(serve, raw, kind, body, cause):
    client = raw(serve("model").address)
    client.send(kind, 1, body)
    assert cause in bytes(client.receive().body).decode()
    assert allocate(client)


def test_a_backend_with_no_engine_says_so(serve, connect):
    with pytest.raises(InputError, match="keeps no cache"):
        connect(serve().address).open_cache(**SIZES)
