"""Limits, and clients that are slow, dead or malformed."""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from qiattn import Config, DeviceError, InputError, open_backend, tile
from qiattn.backends.tiled import Job
from qiattn.service import protocol
from qiattn.service.protocol import Kind
from qiattn.settings import quantise


def request(rows=2, width=8, lanes=4, **settings):
    logits, lengths = np.zeros((rows, width), np.float16), np.full(rows, width)
    return tile.pack(logits, lengths, quantise(Config())._replace(**settings), lanes)


def altered(place, word):
    words = request()
    words[place] = word
    return words.tobytes()


def tile_frame(body):
    return protocol.encode(Kind.TILE, 1, bytes(body))


def rows_frame(*body):
    return protocol.encode(Kind.ROWS, 1, *body)


ROWS = protocol.encode_rows(np.zeros((2, 4), np.float16), Config())
MALFORMED = {
    "unknown kind": (protocol.encode(77, 1), "no request of kind 77"),
    "no tile": (tile_frame(b""), "0 bytes are not a tile"),
    "odd size": (tile_frame(request().tobytes()[:-1]), "not a tile of 4 lanes"),
    "other lanes": (tile_frame(request(lanes=8)), "header is not version 1 for 4 lanes"),
    "unknown tile": (tile_frame(altered(1, 0x0901)), "unknown kind, 9"),
    "cut short": (tile_frame(request()[:-4]), "do not add up"),
    "row count": (tile_frame(altered(2, 3)), "do not add up"),
    "row length": (tile_frame(altered(16, 60_000)), "do not add up"),
    "long row": (tile_frame(request(1, 16_388)), "length must be from 1 to 16384"),
    "large tile": (tile_frame(request(256, 1024)), "too large: the limit is 262144"),
    "no rows": (rows_frame(), "not settings followed by rows"),
    "ragged rows": (rows_frame(*ROWS, b"xx"), "not settings followed by rows"),
    "bad setting": (rows_frame(ROWS[0], ROWS[1].replace(b"0.7", b"7.0"), ROWS[2]), "weight must"),
    "NaN": (rows_frame(*ROWS[:2], b"\xff" * 16), "row 0 has a NaN"),
    "many rows": (rows_frame(*ROWS, bytes(1 << 19)), "too many: the limit is 262144"),
}


@pytest.mark.parametrize("case", MALFORMED)
def test_a_malformed_request_is_named_and_harms_nobody(serve, raw, connect, assert_mirrors, case):
    (frame, cause), running = MALFORMED[case], serve()
    client = raw(running.address)
    client.channel.send(frame, 10)
    reply = client.receive()
    assert reply.kind == Kind.INPUT_ERROR
    assert cause in bytes(reply.body).decode()
    assert running.backend.tiles == 0
    client.send(Kind.TILE, 2, request().data)
    assert client.receive()[:2] == (Kind.TILE, 2)
    assert_mirrors(connect(running.address))


def test_a_tile_that_the_core_would_refuse_does_not_spoil_the_next(serve, raw, connect, logits):
    running, rows = serve("rtl"), logits(5, 40)
    good, bad = connect(running.address), raw(running.address)
    bad.send(Kind.TILE, 1, request(20, 1000, lanes=8, rule=3).data)
    assert bytes(bad.receive().body) == b"the tile's header has an unknown stop rule, 3"
    assert good.run(rows).tobytes() == open_backend("model").run(rows).tobytes()


def announcing(size):
    """An envelope, with no body behind it."""
    return protocol.encode(Kind.TILE, 1)[:20] + size.to_bytes(4, "little") + bytes(8)


@pytest.mark.parametrize(
    ("envelope", "cause"),
    [
        (b"hello" * 20, "not one of qiattn's"),
        (b"QI\x09" + bytes(29), "protocol versions 9 and 2"),
        (announcing(protocol.MAX_BYTES), "too large"),
        (announcing(350_000_000), "too large"),
    ],
    ids=["text", "newer", "just too large", "350 MB"],
)
def test_a_bad_envelope_is_named_at_once_and_ends_its_connection(
    serve, raw, connect, assert_mirrors, envelope, cause
):
    running = serve()
    client = raw(running.address)
    client.channel.send(envelope[: protocol.ENVELOPE_BYTES], 10)
    assert cause in bytes(client.receive().body).decode()
    with pytest.raises(ConnectionError):
        client.receive()
    assert_mirrors(connect(running.address))


def test_the_client_names_a_request_that_is_too_large(serve, connect, assert_mirrors):
    client = connect(serve().address)
    with pytest.raises(InputError, match=f"too large: the limit is {protocol.MAX_BYTES}"):
        list(client.exchange([Job(request(512, 1024), 0, 0)]))
    assert_mirrors(client)


def test_forty_clients_at_once_all_get_their_turn(serve, connect, logits):
    running = serve()
    inputs = [logits(300, 4000) for _ in range(40)]
    with ThreadPoolExecutor(len(inputs)) as pool:
        results = pool.map(lambda rows: connect(running.address, timeout=60).run(rows), inputs)
        np.testing.assert_array_equal(list(results), inputs)


def test_a_client_of_a_full_server_waits_for_a_place(serve, connect, monkeypatch, assert_mirrors):
    monkeypatch.setattr(protocol, "MAX_CLIENTS", 2)
    address = serve().address
    first, _ = connect(address), connect(address)
    with pytest.raises(DeviceError, match=r"silent after 0\.3 s.* its 2 clients"):
        connect(address, timeout=0.3)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(connect, address)
        first.close()
        assert_mirrors(waiting.result())


def flood(client, frame):
    """Send requests, and read no reply, until the server takes no more."""
    with suppress(TimeoutError):
        for _ in range(100):
            client.channel.send(frame, 0.1)
        pytest.fail("the server reads on")


def test_a_client_that_never_reads_holds_up_nobody(serve, raw, connect, assert_mirrors):
    running = serve()
    deaf = raw(running.address)
    flood(deaf, tile_frame(request(255, 1024)))
    assert_mirrors(connect(running.address))
    assert deaf.receive().kind == Kind.TILE


def test_no_clients_can_take_the_server_past_its_stated_memory(serve_command, raw, dial):
    def megabytes(name):
        status = Path(f"/proc/{process.pid}/status").read_text()
        return int(re.search(rf"{name}:\s*(\d+)", status)[1]) / 1000

    process, announced = serve_command()
    address, idle = announced["address"], megabytes("VmRSS")
    # Rows of one logit have the largest reply. Masked ones cost the backend little time.
    frame = rows_frame(*protocol.encode_rows(np.full((1 << 18, 1), -np.inf, "f2"), Config()))
    clients = [raw(address) for _ in range(protocol.MAX_CLIENTS)]
    for _ in range(100):
        dial(address).sendall(bytes(20_000))
    with ThreadPoolExecutor(len(clients)) as pool:
        list(pool.map(lambda client: flood(client, frame), clients))
    for client in clients:  # so that each has had a request in the server
        assert client.receive().kind == Kind.ROWS
    assert megabytes("VmHWM") - idle < protocol.MOST_ADDED_MB


def test_a_client_that_dies_with_requests_waiting_holds_up_nobody(
    serve, raw, connect, assert_mirrors
):
    running = serve()
    good, dying = connect(running.address), raw(running.address)
    running.backend.gate.clear()
    for number in range(protocol.WINDOW):
        dying.send(Kind.TILE, number, request().data)
    assert running.backend.entered.wait(10)
    dying.channel.close()
    running.backend.gate.set()
    assert_mirrors(good)


GREETING = protocol.greeting(wants_key=False)
# How ZeroMQ, which version 1 ran over, opens a connection.
FIRST_VERSION = b"\xff" + bytes(7) + b"\x01\x7f"


@pytest.mark.parametrize("with_key", [False, True])
def test_peers_that_stall_or_speak_another_protocol_hold_up_nobody(
    serve, connect, new_key, dial, assert_mirrors, with_key
):
    key_file = new_key() if with_key else None
    running = serve(key_file=key_file)
    stalls = b"", GREETING[:2], GREETING + b"\x16\x03", GREETING + announcing(200) + bytes(10)
    peers = []
    for opening in (*stalls, b"GET / HTTP/1.1\r\n\r\n", b"\xff" * 5000):
        peers.append(dial(running.address))
        peers[-1].sendall(opening)
        assert_mirrors(connect(running.address, key_file=key_file))
    for peer in peers:
        peer.close()


def test_a_client_of_the_first_version_is_told_of_this_one(serve, dial, caplog):
    peer = dial(serve().address)
    peer.sendall(FIRST_VERSION)
    with peer.makefile("rb") as said:
        assert said.read(len(protocol.TO_FIRST_VERSION))[-32:].startswith(b"QI\x02")
    assert "protocol versions 1 and 2: install the same qiattn on both" in caplog.text
