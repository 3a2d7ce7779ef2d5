"""What a well-behaved client gets."""

import ast
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import qiattn.service
from qiattn import Config, InputError, open_backend, tile
from qiattn.cli import main
from qiattn.service import protocol
from qiattn.service.address import Address
from qiattn.service.protocol import Kind
from qiattn.service.server import _job
from qiattn.settings import quantise


@pytest.mark.parametrize(
    ("name", "fixed_point", "simulated"),
    [("torch", False, False), ("model", True, False), ("rtl", True, True)],
)
def test_any_backend_is_served_as_it_is(serve, connect, logits, name, fixed_point, simulated):
    client, rows = connect(serve(name).address), logits(20, 50)
    assert (client.served, client.fixed_point, client.simulated) == (name, fixed_point, simulated)
    config = Config.paper(threshold=0.123456789, weight=0.61)
    with open_backend(name) as local:
        expected = local.run_with_status(rows, config)
    result = client.run_with_status(rows, config)
    assert result.probs.tobytes() == expected.probs.tobytes()
    assert result.steps.tolist() == expected.steps.tolist()


def test_a_layers_decode_step_is_one_round_trip(serve, connect, assert_mirrors, monkeypatch):
    client, sent, encode = connect(serve().address), [], protocol.encode
    monkeypatch.setattr(
        protocol, "encode", lambda kind, *rest, **times: sent.append(kind) or encode(kind, *rest)
    )
    assert_mirrors(client, (1, 32, 1, 4096))
    assert sent == [Kind.TILE, Kind.TILE]  # one request and its reply


def test_a_window_of_tiles_is_sent_before_any_reply(serve, connect, logits, until):
    running, rows = serve(), logits(20 * (protocol.WINDOW + 1), 40)
    running.backend.tile_logits = 20 * 44
    client = connect(running.address)
    running.backend.gate.clear()
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(client.run, rows)
        until(lambda: client._link.unanswered == protocol.WINDOW)
        with pytest.raises(TimeoutError):
            call.result(0.1)
        assert client._link.unanswered == protocol.WINDOW
        running.backend.gate.set()
        np.testing.assert_array_equal(call.result(), rows)


def test_rows_for_a_backend_with_no_core_are_split_and_joined(serve, connect, logits):
    client = connect(serve("model").address)
    rows = np.where(np.tri(1200, dtype=bool), logits(1200, 1200), -np.inf)
    assert client.run(rows).tobytes() == open_backend("model").run(rows).tobytes()
    assert client.timings().requests > protocol.WINDOW


def test_the_largest_reply_fits_in_a_message(serve, connect):
    probs = connect(serve("model").address).run(np.zeros((protocol.MAX_LOGITS, 1), np.float16))
    assert (probs == 1).all()


def test_the_servers_python_does_not_grow_with_a_rows_length(logits):
    def lines_run(width):
        lengths, lines = np.full(8, width), []
        request = tile.pack(logits(8, width), lengths, quantise(Config()), 8)

        def trace(frame, event, argument):
            lines.append(event)
            return trace

        before = sys.gettrace()
        sys.settrace(trace)
        try:
            job = _job(memoryview(request.tobytes()), backend)
        finally:
            sys.settrace(before)
        assert job.reply_words == tile.reply_words(lengths, 8)
        return len(lines)

    with open_backend("rtl") as backend:
        lines_run(1)  # first calls fill caches
        assert lines_run(16) == lines_run(16_384) > 0


def test_nothing_is_pickled():
    names = set()
    for path in Path(qiattn.service.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            names |= {getattr(node, field, None) for field in ("id", "attr", "name", "module")}
    assert "ssl" in names
    assert not names & {"pickle", "marshal", "eval", "exec"}


def test_clients_at_once_each_get_their_own_answers(serve, connect, logits):
    running = serve()
    inputs = [logits(400, 4000) for _ in range(4)]
    clients = [connect(running.address) for _ in inputs]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda client, rows: client.run(rows), clients, inputs))
    np.testing.assert_array_equal(results, inputs)
    assert running.backend.tiles == sum(client.timings().requests for client in clients) == 28


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_the_command_listens_on_loopback_until_a_signal(serve_command, connect, number):
    process, announced = serve_command()
    assert Address.parse(announced["address"]).host == "127.0.0.1"
    assert announced["key_file"] is None
    assert connect(announced["address"]).run([0, 0], Config(iterations=0)).tolist() == [0.5, 0.5]
    process.send_signal(number)
    assert process.wait(10) == 0


def test_a_port_in_use_is_named_before_the_backend_is_opened(serve):
    running = serve()
    result = CliRunner().invoke(main, ["serve", "--backend=unknown", f"--port={running.port}"])
    assert result.exit_code == 1
    assert result.output == f"Error: cannot listen on {running.address}: Address already in use\n"


@pytest.mark.parametrize(
    ("text", "host", "port"),
    [("tcp://pynq", "pynq", 7020), ("TCP://Pynq:1/", "pynq", 1), ("tcp://[::1]:9", "::1", 9)],
)
def test_addresses_are_read(text, host, port):
    assert Address.parse(text) == (host, port)


@pytest.mark.parametrize("rest", ["", ":7", "a:0", "a:65536", "a:b", "a:7/path", "[::1"])
def test_bad_addresses_are_named(rest):
    with pytest.raises(InputError, match="is not tcp://HOST:PORT"):
        Address.parse(f"tcp://{rest}")


@pytest.mark.parametrize("timeout", [0, -1, None, "5", float("nan"), float("inf")])
def test_a_timeout_is_required(serve, connect, timeout):
    with pytest.raises(InputError, match="timeout must be above 0"):
        connect(serve().address, timeout=timeout)
