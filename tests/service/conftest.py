"""Servers for the tests. Each listens on loopback, on a port that the system picks."""

import json
import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

from qiattn import open_backend
from qiattn.backends.tiled import TiledBackend
from qiattn.geometry import Geometry
from qiattn.service import keys, protocol
from qiattn.service.address import Address
from qiattn.service.channel import Channel
from qiattn.service.server import Server

PATIENCE_S = 10


class Mirror(TiledBackend):
    """A stand-in for a core, whose "probabilities" are the logits, so a reply names its request.

    It runs only while ``gate`` is set, and raises what is in ``faults``, one for each tile.
    """

    tile_logits = 1 << 18

    def __init__(self, lanes=4):
        super().__init__(Geometry(lanes=lanes))
        self.gate, self.entered = threading.Event(), threading.Event()
        self.gate.set()
        self.tiles, self.faults = 0, []

    def exchange(self, jobs):
        lanes = self.geometry.lanes
        for job in jobs:
            self.tiles += 1
            self.entered.set()
            assert self.gate.wait(PATIENCE_S)
            if self.faults:
                raise self.faults.pop(0)
            rows = job.request[16:].reshape(job.request[2], -1).copy()
            rows[:, :lanes] = 0
            yield np.roll(rows, -lanes, axis=1).ravel()


class Running:
    """A server on a thread of this process."""

    def __init__(self, backend, name="mirror", port=0, **options):
        self.backend = backend
        self.server = Server(port=port, **options)
        self.address = self.server.address
        self.port = int(self.address.rpartition(":")[2])
        self.thread = threading.Thread(target=self.server.run, args=(backend, name), daemon=True)
        self.thread.start()

    def stop(self):
        self.server.stop()
        if isinstance(self.backend, Mirror):
            self.backend.gate.set()
        self.thread.join(PATIENCE_S)
        assert not self.thread.is_alive()
        self.server.close()


class RawClient:
    """Speaks the protocol with none of the real client's manners."""

    def __init__(self, connection):
        self.socket, self.channel = connection, Channel(connection)

    def send(self, kind, number, *body):
        self.channel.send(protocol.encode(kind, number, *body), PATIENCE_S)

    def receive(self):
        return self.channel.receive(PATIENCE_S)


@pytest.fixture(autouse=True)
def default_key(tmp_path, monkeypatch):
    """Where the default key is, so that no test reads or writes the user's own."""
    monkeypatch.setenv("XDG_CACHE_HOME", os.environ.get("XDG_CACHE_HOME", f"{Path.home()}/.cache"))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("QIATTN_KEY_FILE", raising=False)
    return tmp_path / ".config/qiattn/key"


@pytest.fixture
def new_key(tmp_path):
    def create(name="key"):
        keys.create(tmp_path / name)
        return tmp_path / name

    return create


@pytest.fixture
def cleanup():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def serve(cleanup):
    """Starts a server on a thread, over the named backend or else a Mirror."""

    def start(name=None, lanes=4, **options):
        backend = cleanup.enter_context(open_backend(name)) if name else Mirror(lanes)
        running = Running(backend, name or "mirror", **options)
        cleanup.callback(running.stop)
        return running

    return start


@pytest.fixture
def serve_command(cleanup):
    """Starts `qiattn serve`, and gives its process and what it announced."""

    def start(*options, backend="model", port=0):
        command = [sys.executable, "-m", "qiattn", "serve", "--json", f"--backend={backend}"]
        process = subprocess.Popen([*command, f"--port={port}", *options], stdout=subprocess.PIPE)
        cleanup.enter_context(process)
        cleanup.callback(process.kill)
        return process, json.loads(process.stdout.readline())

    return start


@pytest.fixture
def connect(cleanup):
    def open_client(address, timeout=PATIENCE_S, **options):
        return cleanup.enter_context(open_backend(address, timeout=timeout, **options))

    return open_client


@pytest.fixture
def dial(cleanup):
    """Opens a bare connection, on which nothing has been said."""
    return lambda address: cleanup.enter_context(
        socket.create_connection(Address.parse(address), PATIENCE_S)
    )


@pytest.fixture
def raw(dial, cleanup):
    def open_client(address):
        connection = dial(address)
        connection.sendall(protocol.greeting(wants_key=False))
        protocol.read_greeting(connection)
        client = RawClient(connection)
        cleanup.callback(client.channel.close)
        return client

    return open_client


@pytest.fixture
def pretend(cleanup):
    """Listens, and gives its address and a function that waits for the next connection."""
    listener = cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))
    listener.settimeout(PATIENCE_S)

    def accept():
        connection = cleanup.enter_context(listener.accept()[0])
        connection.settimeout(PATIENCE_S)
        return connection

    return f"tcp://127.0.0.1:{listener.getsockname()[1]}", accept


@pytest.fixture
def until():
    def wait(condition):
        deadline = time.monotonic() + PATIENCE_S
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.005)

    return wait


@pytest.fixture
def logits():
    generator = np.random.default_rng(0)
    return lambda *shape: (3 * generator.normal(size=shape)).astype(np.float16)


@pytest.fixture
def assert_mirrors(logits):
    """Checks that a client of a Mirror gets the answer to a request that is new each time."""

    def check(client, shape=(3, 10)):
        rows = logits(*shape)
        np.testing.assert_array_equal(client.run(rows), rows)

    return check
