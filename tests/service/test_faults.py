"""Servers that fail, stall, die and come back: a tile is answered once, or the call raises."""

import multiprocessing
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from qiattn import Config, DeviceError, InputError, open_backend
from qiattn.service import protocol
from qiattn.service.address import Address
from qiattn.service.protocol import Kind


def noticed(client):
    """Whether the news of a lost connection has reached the client."""
    return lambda: not client._link.settle()


@pytest.mark.parametrize("with_key", [False, True])
def test_after_a_restart_the_next_call_just_works(
    serve, connect, new_key, until, assert_mirrors, with_key
):
    key_file = new_key() if with_key else None
    old = serve(key_file=key_file)
    client = connect(old.address, key_file=key_file)
    assert_mirrors(client)
    old.stop()
    new = serve(lanes=16, port=old.port, key_file=key_file)
    until(noticed(client))
    assert_mirrors(client)
    assert (old.backend.tiles, new.backend.tiles, client.geometry.lanes) == (1, 1, 16)


def test_a_restart_with_another_backend_is_followed(serve, connect, until, logits):
    old, rows = serve("rtl"), logits(3, 10)
    client = connect(old.address)
    expected, before = client.run(rows), client.counters()
    old.stop()
    serve("model", port=old.port)
    until(noticed(client))
    np.testing.assert_array_equal(client.run(rows), expected)
    assert (client.served, client.simulated) == ("model", False)
    assert (before.rows, client.counters().rows) == (3, 6)


def test_a_server_killed_mid_call_raises_and_nothing_is_sent_again(
    serve_command, serve, connect, until, logits, assert_mirrors
):
    process, announced = serve_command()
    client, port = connect(announced["address"], timeout=60), Address.parse(announced["address"])[1]
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(client.run, np.tile(logits(1, 4096), (4096, 1)), Config.paper())
        until(lambda: client._timings.requests)
        process.kill()
        with pytest.raises(DeviceError, match="was lost; the next call reconnects"):
            call.result(10)
    process.wait(10)
    with socket.create_server(("127.0.0.1", port)) as placeholder:
        placeholder.shutdown(socket.SHUT_RD)  # refuses connections
        with pytest.raises(DeviceError, match=r"cannot connect to .* is qiattn serve running"):
            client.run([0])
    new = serve(port=port)
    assert_mirrors(client)
    assert new.backend.tiles == 1


def test_a_late_reply_is_never_taken_for_the_next(serve, connect, assert_mirrors):
    running = serve()
    client = connect(running.address, timeout=0.5)
    running.backend.gate.clear()
    with pytest.raises(DeviceError, match=rf"{running.address} did not answer within 0\.5 s"):
        assert_mirrors(client)
    running.backend.gate.set()
    assert_mirrors(client)
    assert running.backend.tiles == 2


def test_a_call_cut_short_leaves_no_reply_for_the_next(serve, connect, assert_mirrors, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    client = connect(serve().address)
    with monkeypatch.context() as patch:
        patch.setattr("qiattn.tile.unpack", interrupt)
        with pytest.raises(KeyboardInterrupt):
            assert_mirrors(client, (400, 4000))
    assert_mirrors(client, (400, 4000))


@pytest.mark.parametrize(
    ("fault", "kind", "message"),
    [
        (DeviceError("the DMA hung"), DeviceError, r"^tcp://127\.0\.0\.1:\d+: the DMA hung$"),
        (InputError("not that"), InputError, "^not that$"),
        (KeyError("x"), DeviceError, "the backend failed: KeyError: 'x'$"),
    ],
)
@pytest.mark.parametrize("shape", [(3, 10), (400, 4000)])
def test_a_backends_error_reaches_its_client(
    serve, connect, assert_mirrors, fault, kind, message, shape
):
    running = serve()
    client = connect(running.address)
    running.backend.faults.append(fault)
    with pytest.raises(kind, match=message):
        assert_mirrors(client, shape)
    assert_mirrors(client, shape)


def test_a_listener_that_says_nothing_times_out(pretend):
    with pytest.raises(DeviceError, match=r"is silent after 0\.2 s: it is not qiattn serve"):
        open_backend(pretend[0], timeout=0.2)


GREETING = protocol.greeting(wants_key=False)


@pytest.mark.parametrize(
    ("said", "message"),
    [
        (b"hello", "not one of qiattn's"),
        (b"\xff" + bytes(8) + b"\x7f", "versions 1 and 2: install the same qiattn on both"),
        (b"QI\x09\0", "versions 9 and 2"),
        (GREETING + b"hello" * 7, "not one of qiattn's"),
        (GREETING + protocol.encode(Kind.STATUS, 2, b"{}"), "answered out of turn"),
        (GREETING + protocol.encode(Kind.STATUS, 1, b"{}"), "did not describe itself"),
        (GREETING + protocol.encode(Kind.STATUS, 1, b"\xff"), "did not describe itself"),
    ],
)
def test_a_server_that_talks_nonsense_is_named(pretend, connect, said, message):
    address, accept = pretend
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(connect, address)
        accept().sendall(said)
        with pytest.raises(DeviceError, match=message):
            call.result()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("with_key", [False, True])
def test_a_forked_child_gets_a_connection_of_its_own(serve_command, connect, new_key, with_key):
    key_file = new_key() if with_key else None
    _, announced = serve_command(*[f"--key-file={key_file}"] * with_key)
    client, ones = connect(announced["address"], key_file=key_file), np.ones((1, 1, 8))
    cache = client.open_cache(heads=1, width=8, capacity=4)
    cache.append(ones, ones)

    def in_the_child():
        assert client.run([0, 0], Config(iterations=0)).tolist() == [0.5, 0.5]
        with pytest.raises(DeviceError, match="a fork: open a new one"):
            cache.attend(ones[0])
        cache.close()
        client.close()

    child = multiprocessing.get_context("fork").Process(target=in_the_child, daemon=True)
    with client._exclusive():  # as if another thread were in a call
        child.start()
    child.join(30)
    assert child.exitcode == 0
    np.testing.assert_allclose(cache.attend(ones[0]), ones[0], atol=0.01)
