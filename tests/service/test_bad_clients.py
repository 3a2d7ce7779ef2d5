"""Limits, and clients that are slow, dead or malformed."""

import socket
from contextlib import suppress

import numpy as np
import pytest
import zmq

from qiattn import Config, InputError, open_backend, tile
from qiattn.backends.tiled import Job
from qiattn.service import inbox, protocol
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
    return [protocol.encode(Kind.TILE, 1, bytes(body))]


def rows_frame(*body):
    return [protocol.encode(Kind.ROWS, 1, *body)]


ROWS = protocol.encode_rows(np.zeros((2, 4), np.float16), Config())
MALFORMED = {
    "empty": ([b""], "not one of qiattn's"),
    "text": ([b"hello" * 20], "not one of qiattn's"),
    "two frames": ([b"QI", b"more"], "must be one frame"),
    "newer": ([b"QI\x09" + bytes(29)], "protocol versions 9 and 1"),
    "unknown kind": ([protocol.encode(77, 1)], "no request of kind 77"),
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
    (frames, cause), running = MALFORMED[case], serve()
    client = raw(running.address)
    client.socket.send_multipart(frames)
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


def test_an_oversized_message_ends_its_connection(serve, raw, connect, assert_mirrors, cleanup):
    running = serve()
    client = raw(running.address)
    monitor = cleanup.enter_context(client.socket.get_monitor_socket(zmq.EVENT_DISCONNECTED))
    cleanup.callback(client.socket.disable_monitor)
    client.socket.send(bytes(protocol.MAX_BYTES + 1))
    assert monitor.poll(10_000)
    assert not client.socket.poll(0)
    assert_mirrors(connect(running.address))


def test_the_client_names_a_request_that_is_too_large(serve, connect, assert_mirrors):
    client = connect(serve().address)
    with pytest.raises(InputError, match=f"too large: the limit is {protocol.MAX_BYTES}"):
        list(client.exchange([Job(request(512, 1024), 0, 0)]))
    assert_mirrors(client)


def replies_to_a_backlog(running, clients, each):
    """Every reply, when all these requests have come while the backend was held up."""
    running.backend.gate.clear()
    first, *_ = clients
    first.send(Kind.TILE, 0, request().data)
    assert running.backend.entered.wait(10)
    for client in clients:
        for number in range(1, each + 1):
            client.send(Kind.TILE, number, request().data)
    assert not first.socket.poll(300)  # time for them to arrive
    running.backend.gate.set()
    return [first.receive(), *(client.receive() for client in clients for _ in range(each))]


def causes(replies):
    return {bytes(reply.body).decode() for reply in replies if reply.kind != Kind.TILE}


def test_a_client_past_its_window_is_refused(serve, raw):
    running = serve()
    replies = replies_to_a_backlog(running, [raw(running.address)], protocol.WINDOW)
    assert sorted(reply.number for reply in replies) == list(range(protocol.WINDOW + 1))
    assert causes(replies) == {"a client may have only 4 requests unanswered"}
    assert running.backend.tiles == protocol.WINDOW


def test_a_full_queue_refuses_the_rest(serve, raw):
    running = serve()
    clients = [raw(running.address) for _ in range(inbox.MAX_WAITING)]
    replies = replies_to_a_backlog(running, clients, 2)
    assert causes(replies) == {"the server is busy: 128 requests are waiting"}
    assert running.backend.tiles == sum(reply.kind == Kind.TILE for reply in replies)


def test_a_client_that_never_reads_holds_up_nobody(serve, raw, connect, assert_mirrors):
    running, large = serve(), request(255, 1024)
    good, deaf = connect(running.address), raw(running.address, rcvhwm=1, rcvbuf=4096)
    for number in range(100):  # far more than the queues and the kernel's buffers hold
        deaf.send(Kind.TILE, number, large.data)
        assert_mirrors(good)
    kept = 0
    while deaf.socket.poll(500):
        kept += deaf.receive().kind == Kind.TILE
    assert 0 < kept < 60


def test_a_client_that_dies_with_requests_waiting_holds_up_nobody(
    serve, raw, connect, assert_mirrors
):
    running = serve()
    good, dying = connect(running.address), raw(running.address)
    running.backend.gate.clear()
    for number in range(protocol.WINDOW):
        dying.send(Kind.TILE, number, request().data)
    assert running.backend.entered.wait(10)
    dying.socket.close()
    running.backend.gate.set()
    assert_mirrors(good)


# ZMTP 3.0's greeting and READY command, then 10 bytes of a frame that announces 200.
GREETING = b"\xff" + bytes(8) + b"\x7f\x03\x00" + b"NULL".ljust(52, b"\0")
HALF_A_FRAME = GREETING + b"\x04\x1c\x05READY\x0bSocket-Type\0\0\0\x06DEALER\x00\xc8" + bytes(10)


@pytest.mark.parametrize("with_key", [False, True])
def test_peers_that_stall_or_speak_another_protocol_hold_up_nobody(
    serve, connect, new_key, cleanup, assert_mirrors, with_key
):
    key_file = new_key() if with_key else None
    running = serve(key_file=key_file)
    for opening in (b"", GREETING[:5], HALF_A_FRAME, b"GET / HTTP/1.1\r\n\r\n", b"\xff" * 5000):
        peer = cleanup.enter_context(socket.create_connection(("127.0.0.1", running.port), 10))
        with suppress(ConnectionError):
            peer.sendall(opening)
        assert_mirrors(connect(running.address, key_file=key_file))
