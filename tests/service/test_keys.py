"""Who may connect."""

import pytest
import zmq
from click.testing import CliRunner

from qiattn import DeviceError, InputError
from qiattn.cli import main
from qiattn.service import keys, link
from qiattn.service.address import Address
from qiattn.service.protocol import Kind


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
    monkeypatch.setattr(zmq.Socket, "bind", lambda *_: pytest.fail("it listened"))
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


def test_the_public_half_alone_is_refused(serve, raw, new_key):
    path = new_key()
    running, key, other = serve(key_file=path), keys.load(path), keys.load(new_key("other"))
    stranger, friend = (
        raw(
            running.address,
            curve_serverkey=key.public,
            curve_publickey=own.public,
            curve_secretkey=own.secret,
        )
        for own in (other, key)
    )
    stranger.send(Kind.STATUS, 1)
    friend.send(Kind.STATUS, 1)
    assert friend.receive().kind == Kind.STATUS
    assert not stranger.socket.poll(300)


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
    assert key.secret.decode() not in repr(key)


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
