"""``qiattn serve`` and ``qiattn keygen``: a backend for other processes and machines."""

import json
import signal
from pathlib import Path

import click

from qiattn.backends import open_backend
from qiattn.cli.options import FILE, json_option, those_given
from qiattn.progress import say
from qiattn.service.address import DEFAULT_CACHE_MB, DEFAULT_HOST, DEFAULT_PORT


@click.command()
@click.option("--backend", default="pynq", help="The backend to serve.")
@click.option("--lanes", type=int, help="Logits a cycle, for the model and rtl backends.")
@click.option("--host", default=DEFAULT_HOST, help="Where to listen. Beyond loopback needs a key.")
@click.option("--port", type=click.IntRange(0, 65535), default=DEFAULT_PORT, help="0 picks one.")
@click.option("--key-file", type=FILE, help="Require this key, on loopback too.")
@click.option(
    "--cache-memory",
    type=click.IntRange(min=0),
    default=DEFAULT_CACHE_MB,
    help="The most megabytes for all clients' caches.",
)
@json_option
def serve(
    backend: str,
    lanes: int | None,
    host: str,
    port: int,
    key_file: Path | None,
    cache_memory: int,
    as_json: bool,
) -> None:
    """Serve a backend as tcp://HOST:PORT, until Ctrl-C."""
    from qiattn.service.server import Server

    options = those_given({"lanes": lanes})
    # The port first: a second server must fail before it reprograms the first one's board.
    server = Server(host, port, key_file, cache_memory * 10**6)
    with server, open_backend(backend, **options) as opened:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: server.stop())
        key = server.key_file and str(server.key_file)
        if as_json:
            say(json.dumps({"address": server.address, "backend": backend, "key_file": key}))
        else:
            peers = f"clients with the key in {key}" if key else "this machine only"
            say(f"Serving {backend} to {peers}, at {server.address}")
        server.run(opened, backend)


@click.command()
@click.option("--key-file", type=FILE, help="Where to write it.  [default: ~/.config/qiattn/key]")
@json_option
def keygen(key_file: Path | None, as_json: bool) -> None:
    """Create the key that a server and its clients share."""
    from qiattn.service import keys

    path = key_file or keys.default_path()
    keys.create(path)
    if as_json:
        say(json.dumps({"key_file": str(path)}))
    else:
        say(f"Wrote {path}. Copy it to the same place on the other machine, with scp -p.")
