"""The traffic of `bench.losses`, at a small size and with a tiny tokenizer."""

import asyncio
from random import Random

import pytest

from bench.losses.scores import score
from bench.losses.traffic import Traffic
from bench.losses.trial import WORLDS, run
from tests.support.chats import prose

CAUSES = {
    "roomy": {"system_changed", "tools_changed", "messages_changed", "namespace_changed"},
    "thinking": {"template_rewrote"},
    "tight": {"evicted"},
    "checkpoints": {"system_changed", "tools_changed", "messages_changed", "namespace_changed", "no_checkpoint"},
    "replicas": {"other_replica"},
}


@pytest.mark.slow
@pytest.mark.parametrize("world", WORLDS, ids=lambda world: world.name)
def test_planted_causes_are_found_and_healthy_chats_raise_no_alarm(world, tiny_model, tmp_path):
    world = world._replace(capacity=3000) if world.name == "tight" else world
    traffic = Traffic(Random(1), prose(0, 100_000).split(), scale=2)
    verdicts = asyncio.run(run(world, str(tiny_model), tmp_path, 2 * len(world.kinds) + 4, traffic))
    assert {verdict.truth for verdict in verdicts} == CAUSES[world.name] | {None}
    for row in score(verdicts):
        assert min(row.precision, row.recall) >= 0.98 and (row.count_error or 0) < 0.4, row
