import socket
import threading

import numpy as np
import pytest

from runtime import wire
from runtime.parallel.messages import Copy, Region, ToRank
from runtime.scheduling.request import Request, SamplingParams
from runtime.wire.process import has_hung_up

MESSAGES = [wire.Abort(1, 2), wire.Release("t" * 300), wire.Flush()]


@pytest.fixture
def sockets():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        yield ours, theirs


def test_messages_survive_any_cut_of_the_stream():
    data = b"".join(map(wire.frame, MESSAGES))
    unframer = wire.Unframer(wire.Command)
    assert [message for byte in data for message in unframer.feed(bytes([byte]))] == MESSAGES


def test_a_channel_gives_every_whole_message_and_then_the_end(sockets):
    ours, theirs = sockets
    theirs.sendall(b"".join(map(wire.frame, MESSAGES)) + wire.frame(wire.Check())[:-1])
    assert not has_hung_up(ours)
    theirs.close()
    assert has_hung_up(ours)
    channel = wire.Channel(ours, wire.Command)
    assert list(iter(channel.receive, None)) == MESSAGES
    with pytest.raises(ConnectionError):
        channel.receive_available()


def test_arrays_larger_than_one_read_cross_a_channel(sockets):
    sender, receiver = (wire.Channel(each, ToRank) for each in sockets)
    slots = np.arange(2**18, dtype=np.int32)
    sending = threading.Thread(target=sender.send, args=[Copy(1, True, slots, Region(0, 8), slots[::-1])])
    sending.start()
    copy = receiver.receive()
    sending.join()
    assert np.array_equal(copy.slots, slots) and np.array_equal(copy.rows, slots[::-1])


def test_the_choices_of_a_job_cross_the_socket_with_one_copy_of_its_prompt_and_grammar():
    params = SamplingParams(grammar="g" * 10_000)
    request = Request(id=-1, prompt=bytes(10_000), params=params, tenant="a", namespace="")
    data = wire.frame(wire.Submit(request, [(id, 100 + id) for id in range(128)]))
    assert len(data) < 22_000
    (submit,) = wire.Unframer(wire.Command).feed(data)
    choices = [(each.id, each.params.seed, each.billed) for each in submit.requests()]
    assert choices == [(id, 100 + id, id == 0) for id in range(128)]
