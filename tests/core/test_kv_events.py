"""KV events, read by a decoder that knows only the wire format."""

import json
import random
import socket
from functools import partial

import msgpack
import pytest
import zmq

from radix import Breakpoint, PromptCache, RadixCache, block_hashes
from radix.cache import set_listener
from radix.tokens import Scope, unpack
from radix.tree.nodes import ancestry, descendants
from runtime.core.kv_events import open_publisher
from runtime.errors import ConfigError
from tests.support.cluster import FleetServer
from tests.support.server import LiveServer, ScriptedRunner, wait_until

END = b"\xff" * 8
STORED_FIELDS = {"block_hashes", "parent_block_hash", "token_ids", "block_size", "lora_id", "medium", "lora_name"}


class Mirror:
    """The prefix of every stored block, by its hash."""

    def __init__(self):
        self.prefixes, self.parents, self.num_batches = {}, {}, 0

    def read(self, number, payload):
        assert int.from_bytes(number, "big") == self.num_batches
        self.num_batches += 1
        timestamp, events, self.replica = msgpack.unpackb(payload)
        assert isinstance(timestamp, float)
        for event in events:
            getattr(self, event.pop("type"))(event)

    def BlockStored(self, event):
        assert set(event) == STORED_FIELDS and len(event["token_ids"]) == 16 * len(event["block_hashes"]) > 0
        parent = event["parent_block_hash"]
        for index, name in enumerate(event["block_hashes"]):
            assert name not in self.prefixes and 0 <= name < 2**64
            before = () if parent is None else self.prefixes[parent]
            self.prefixes[name] = before + tuple(event["token_ids"][16 * index : 16 * index + 16])
            self.parents[name], parent = parent, name

    def BlockRemoved(self, event):
        assert set(event) == {"block_hashes", "medium"}
        for name in event["block_hashes"]:
            del self.prefixes[name], self.parents[name]
            assert name not in self.parents.values()

    def AllBlocksCleared(self, event):
        assert not event
        self.prefixes, self.parents = {}, {}


def resident_blocks(cache):
    blocks = {}
    for node in descendants(cache.index.root):
        if node.slots and not node.is_checkpoint:
            path = list(ancestry(node))[::-1]
            tokens = unpack(b"".join(each.key for each in path)).tolist()
            public = sum(each.length for each in path if each.owner[1] is None)
            hashes = block_hashes(tokens, namespace=node.owner[0], tenant=node.owner[1] or "", public_length=public)
            blocks |= {int.from_bytes(each[-8:], "big"): tuple(tokens[: 16 * k]) for k, each in enumerate(hashes, 1)}
    return blocks


@pytest.fixture
def context():
    context = zmq.Context()
    context.rcvtimeo = 60_000
    yield context
    context.destroy(0)


@pytest.fixture
def sockets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("z")  # a socket's path must be short
    return {"endpoint": f"ipc://{folder}/events", "replay_endpoint": f"ipc://{folder}/replay"}


def replay(context, address, start):
    with context.socket(zmq.DEALER) as client:
        client.connect(address)
        client.send_multipart([b"", start.to_bytes(8, "big")])
        batches = []
        while (frames := client.recv_multipart())[2] != END:
            batches.append(frames[2:])
        assert frames == [b"", b"", END, b""]
        return batches


def catch_up(mirror, context, address):
    for batch in replay(context, address, mirror.num_batches):
        mirror.read(*batch)
    return mirror.prefixes


@pytest.mark.parametrize(("seed", "longest", "checkpoint_slots"), [(0, 70, 0), (1, 70, 0), (2, 1500, 0), (3, 70, 20)])
@pytest.mark.slow
def test_the_events_rebuild_what_is_on_the_device(context, sockets, seed, longest, checkpoint_slots):
    rng, cache, mirror = random.Random(seed), RadixCache(12 * longest, checkpoint_slots=checkpoint_slots), Mirror()
    contract = PromptCache(cache, min_cacheable_tokens=16, budget_tokens=2 * longest)
    publisher = open_publisher(json.dumps(sockets), 0)
    set_listener(cache, publisher)
    prompts, held = [[]], []
    for step in range(1, 241):
        base = rng.choice(prompts)
        tokens = base[: rng.randint(0, min(len(base), longest))] + rng.choices(range(3), k=rng.randint(1, longest))
        prompts.append(tokens)
        tenant, namespace, dice = rng.choice("ab"), rng.choice(["", "", "salt"]), rng.random()
        if dice < 0.02:
            contract.flush()
        elif dice < 0.2:
            cache.evict(rng.randint(1, longest))
        elif dice < 0.35:
            held.append(sequence := cache.open(tokens, Scope(tenant, namespace)))
            sequence.grow()
            sequence.commit(rng.randint(sequence.hit, len(tokens)))
            if len(held) > 2:
                held[0].commit()
                held.pop(0).close()
        else:
            points = [Breakpoint(32, scope="global")] * (len(tokens) >= 32 and dice < 0.6)
            contract.bill(tokens, points, now=step * 60, tenant=tenant, namespace=namespace)
        publisher.send()
        if step % 40 == 0:
            expected = resident_blocks(cache)
            wait_until(lambda: catch_up(mirror, context, sockets["replay_endpoint"]) == expected, 10)  # noqa: B023
    publisher.close()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.mark.slow
def test_a_server_publishes_in_three_frames_and_replays_the_same(tiny_model, context, sockets):
    settings = sockets | {"endpoint": f"tcp://127.0.0.1:{free_port()}", "topic": "kv@pod@model", "buffer_steps": 2}
    with LiveServer(ScriptedRunner(), model=tiny_model, kv_events_config=json.dumps(settings)) as server:
        subscriber = context.socket(zmq.SUB)
        subscriber.subscribe(b"kv@")
        subscriber.connect(settings["endpoint"])
        wait_until(lambda: server.http.post("/flush_cache") and subscriber.poll(20))  # a subscription takes a moment
        server.http.post("/generate", json={"input_ids": [7] * 40, "sampling_params": {"max_new_tokens": 10}})
        mirror, heard = Mirror(), []
        while len(mirror.prefixes) < 3:
            topic, *batch = subscriber.recv_multipart()
            mirror.num_batches = mirror.num_batches or int.from_bytes(batch[0], "big")
            mirror.read(*batch)
            heard.append(batch)
        assert topic == b"kv@pod@model" and max(mirror.prefixes.values()) == (7,) * 40 + (100,) * 8

        with context.socket(zmq.DEALER) as confused:
            confused.connect(sockets["replay_endpoint"])
            confused.send(b"no number")
            assert replay(context, sockets["replay_endpoint"], 0) == heard[-2:]


def test_each_replica_publishes_its_own(tiny_model, context, sockets):
    with FleetServer(model=tiny_model, dp_size=2, kv_events_config=json.dumps(sockets)) as server:
        for token in 7, 8:
            server.http.post("/generate", json={"input_ids": [token] * 16, "sampling_params": {"max_new_tokens": 1}})
        mirrors = {"": Mirror(), "_dp1": Mirror()}
        for suffix, mirror in mirrors.items():
            wait_until(partial(catch_up, mirror, context, sockets["replay_endpoint"] + suffix))
    assert [mirror.replica for mirror in mirrors.values()] == [0, 1]
    assert sorted(list(mirror.prefixes.values()) for mirror in mirrors.values()) == [[(7,) * 16], [(8,) * 16]]


def test_it_connects_to_an_endpoint_that_a_router_has_bound(context):
    subscriber = context.socket(zmq.SUB)
    subscriber.subscribe(b"")
    port = subscriber.bind_to_random_port("tcp://127.0.0.1")
    publisher = open_publisher(json.dumps({"endpoint": f"tcp://127.0.0.1:{port - 1}", "bind": False}), 1)
    wait_until(lambda: publisher.cleared() or publisher.send() or subscriber.poll(20))
    assert msgpack.unpackb(subscriber.recv_multipart()[2])[1:] == [[{"type": "AllBlocksCleared"}], 1]
    publisher.close()


@pytest.mark.parametrize("flag", [None, '{"enable_kv_cache_events": false}', '{"publisher": "null"}'])
def test_it_is_off_unless_asked_for(flag):
    assert open_publisher(flag, 0) is None


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("yes", "JSON object"),
        ('{"endpoin": "x"}', "endpoin"),
        ('{"hwm": -1}', "hwm"),
        ('{"publisher": "kafka"}', "kafka"),
        ('{"endpoint": "5557"}', "tcp://HOST:PORT"),
        ('{"endpoint": "tcp://127.0.0.1:70000"}', "tcp://HOST:PORT"),
    ],
)
def test_bad_settings_are_named(flag, words):
    with pytest.raises(ConfigError, match=words):
        open_publisher(flag, 0)


def test_a_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(ConfigError, match="in use"):
        open_publisher(json.dumps({"endpoint": f"tcp://127.0.0.1:{taken.getsockname()[1]}"}), 0)


def test_the_keys_of_an_image_go_out_as_unsigned_numbers_that_are_no_tokens(context, sockets):
    cache = RadixCache(100)
    publisher = open_publisher(json.dumps(sockets), 0)
    set_listener(cache, publisher)
    cache.insert([7] * 14 + [-2, -1 - 2**30])
    publisher.send()
    mirror = Mirror()
    wait_until(lambda: catch_up(mirror, context, sockets["replay_endpoint"]))
    publisher.close()
    assert list(mirror.prefixes.values()) == [(7,) * 14 + (2**32 - 2, 3 * 2**30 - 1)]
