"""Who may connect."""

import platform
import socket
import ssl

import pytest
from click.testing import CliRunner

from qiattn import DeviceError, InputError
from qiattn.cli import main
from qiattn.service import keys, link, protocol, tls
from qiattn.service.address import Address


@pytest.fixture
def as_if_remote(monkeypatch):
    """Both ends take loopback for a network, so that no test has to use a real one."""
    monkeypatch.setattr(Address, "is_loopback", False)


def test_only_loopback_counts_as_this_machine():
    hosts = ["127.0.0.1", "127.3.2.1", "::1", "0.0.0.0", "::", "192.0.2.1", "2001:db8::1"]
    assert [host for host in hosts if Address(host, 1).is_loopback] == hosts[:3]
    assert Address("localhost", 1).resolve().is_loopback


@pytest.mark.parametrize("host", ["0.0.0.0", "0", "::"])
def test_the_command_will_not_listen_elsewhere_without_a_key(host, default_key, monkeypatch):
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("it listened"))
    result = CliRunner().invoke(main, ["serve", "--backend=model", f"--host={host}", "--port=0"])
    assert result.exit_code == 1
    assert result.output.endswith(f"and there is none at {default_key}: run qiattn keygen\n")


def test_after_keygen_both_ends_use_the_key_elsewhere(
    as_if_remote, serve, connect, default_key, assert_mirrors
):
    assert CliRunner().invoke(main, ["keygen"]).exit_code == 0
    running = serve()
    assert running.server.key_file == default_key
    assert_mirrors(connect(running.address), (300, 4000))


def test_a_client_never_goes_elsewhere_without_a_key(serve, connect, request, monkeypatch):
    running = serve()
    request.getfixturevalue("as_if_remote")
    monkeypatch.setattr(link, "Link", lambda *_: pytest.fail("it connected"))
    with pytest.raises(DeviceError, match="needs its key"):
        connect(running.address)


def test_a_wrong_key_or_none_is_refused(serve, connect, new_key, default_key, assert_mirrors):
    key, wrong = new_key(), new_key("wrong")
    running = serve(key_file=key)
    with pytest.raises(DeviceError, match=f"needs its key: copy its key file to {default_key}"):
        connect(running.address)
    with pytest.raises(DeviceError, match=f"refused the key in {wrong}"):
        connect(running.address, key_file=wrong)
    assert_mirrors(connect(running.address, key_file=str(key)))


def keyed(connection, context):
    connection.sendall(protocol.greeting(wants_key=False))
    assert protocol.read_greeting(connection)
    return context.wrap_socket(connection)


def test_a_client_that_trusts_the_server_but_has_no_key_is_refused(serve, dial, new_key):
    trusting = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    trusting.check_hostname, trusting.verify_mode = False, ssl.CERT_NONE
    with pytest.raises(OSError, match=r"(?i)alert|reset|eof"):
        keyed(dial(serve(key_file=new_key()).address), trusting)


@pytest.mark.parametrize(("machine", "cipher"), [("armv7l", "CHACHA20"), ("x86_64", "AES128-GCM")])
def test_the_cipher_suits_the_servers_processor(serve, dial, new_key, monkeypatch, machine, cipher):
    path = new_key()
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")
    context = tls.context(keys.load(path), server=False)
    monkeypatch.setattr(platform, "machine", lambda: machine)
    with keyed(dial(serve(key_file=path).address), context) as connection:
        assert cipher in connection.cipher()[0]


def test_a_key_named_in_the_environment_is_required_on_loopback(
    serve, connect, new_key, monkeypatch, assert_mirrors, tmp_path
):
    monkeypatch.setenv("QIATTN_KEY_FILE", str(tmp_path / "named"))
    with pytest.raises(InputError, match="QIATTN_KEY_FILE needs a key"):
        serve()
    new_key("named")
    running = serve()
    assert_mirrors(connect(running.address))
    monkeypatch.delenv("QIATTN_KEY_FILE")
    with pytest.raises(DeviceError, match="needs its key"):
        connect(running.address)


def test_a_key_file_of_the_first_release_still_works(serve, connect, tmp_path, assert_mirrors):
    path = tmp_path / "released"
    path.write_text(f"qiattn-key-1 {'0123456789abcdef' * 4}\n")
    path.chmod(0o600)
    assert_mirrors(connect(serve(key_file=path).address, key_file=path))


def test_a_client_with_a_key_refuses_a_server_without(serve, connect, new_key):
    with pytest.raises(DeviceError, match="the server must use the same key file"):
        connect(serve().address, key_file=new_key())


def test_the_command_takes_a_key_on_loopback(serve_command, connect, default_key):
    keys.create(default_key)
    _, announced = serve_command(f"--key-file={default_key}")
    assert connect(announced["address"]).served == "model"
    default_key.unlink()
    with pytest.raises(DeviceError, match="needs its key"):
        connect(announced["address"])


def test_keygen_writes_a_private_key_and_never_replaces_one(default_key, new_key):
    CliRunner().invoke(main, ["keygen"])
    content = default_key.read_text()
    assert default_key.stat().st_mode & 0o777 == 0o600
    again = CliRunner().invoke(main, ["keygen"])
    assert (again.exit_code, default_key.read_text()) == (1, content)
    assert "exists: delete it first" in again.output
    assert list(default_key.parent.iterdir()) == [default_key]
    assert new_key().read_text() != content


def test_a_key_survives_an_editor(new_key):
    path = new_key()
    key = keys.load(path)
    path.write_bytes(b"\xef\xbb\xbf\r\n" + path.read_bytes().upper().replace(b"\n", b"\r\n\r\n"))
    assert keys.load(path) == key
    assert repr(key) == "Key(...)"


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.unlink(), "cannot read the key .* No such file"),
        (lambda path: path.chmod(0o640), "run chmod 600"),
        (lambda path: path.write_bytes(b"\xff\x00"), "not a key made by qiattn keygen"),
        (lambda path: path.write_text(path.read_text()[:-2]), "not a key made by qiattn keygen"),
    ],
)
def test_a_bad_key_stops_the_server(serve, new_key, spoil, message):
    spoil(path := new_key())
    with pytest.raises(InputError, match=message):
        serve(key_file=path)
