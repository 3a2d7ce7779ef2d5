"""The server and the client take a reply's size from the kind of tile."""

import pytest

import second_kind
from qiattn import InputError
from qiattn.kinds import Job


@pytest.fixture
def send(serve, connect, monkeypatch):
    def exchange(jobs):
        for job in jobs:
            yield second_kind.reply_to(job.request)[: job.reply_words]

    second_kind.install(monkeypatch)
    running = serve()
    running.backend.exchange = exchange
    client = connect(running.address)
    return lambda request: next(client.exchange([Job(request, 0, 0)]))


@pytest.mark.parametrize(("taken", "given"), [(1, 9), (9, 2)], ids=["longer", "shorter"])
def test_a_reply_of_another_size_arrives_whole(send, taken, given):
    request = second_kind.request(5, taken, given)
    assert send(request).tolist() == second_kind.reply_to(request).tolist()


def test_a_small_request_for_too_large_a_reply_is_refused(send):
    assert len(send(second_kind.request(64, 1, 1024))) == 262_144
    with pytest.raises(InputError, match="a reply of 266240 words is too large"):
        send(second_kind.request(65, 1, 1024))
