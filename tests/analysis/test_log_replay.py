"""`simulate` on the log of a real server, against what that server told its callers."""

import base64
import json
import math
from dataclasses import replace
from pathlib import Path

import pytest

from runtime import TraceError, simulate
from runtime.analysis.replays.arrivals import Arrivals
from runtime.analysis.replays.logged_server import speeds_of
from runtime.analysis.traces.sources import read_source
from runtime.analysis.traces.trace import Trace
from runtime.scheduling import speculation
from tests.support.drafters import FreeRows
from tests.support.logged_traffic import Traffic, serve
from tests.support.models import make_config
from tests.support.server import LiveServer, ScriptedRunner

OLD_LOGS = [Path(__file__).with_name("log_v1.jsonl"), Path(__file__).parents[1] / "release/3267e90/requests.jsonl"]
SMALL = Traffic(chats=4, turns=4, system=100, reply=40)
SHORT = replace(SMALL, system=6, question=6, reply=8)


def read(log):
    """Without the server's own hits, which a replay must not need."""
    return [json.loads(line) | {"cached_tokens": 0} for line in log.read_text().splitlines()]


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    return serve(tmp_path_factory.mktemp("chats"), SHORT)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("traffic", "shape", "capacity"),
    [
        (replace(SMALL, tools=True, n=2, retries=0.3), "dense", 2500),
        (replace(SMALL, ending="mixed", n=2), "recurrent", 100_000),
        (replace(SMALL, marked=True), "window", 1900),
        (replace(SMALL, rewrites=True), "recurrent", 1300),
        (replace(SMALL, rewrites=True, prewarm=False), "dense", 100_000),
    ],
    ids=["tools and choices", "cut replies", "leases and windows", "prewarms", "no prewarms"],
)
def test_a_replay_hits_what_the_server_hit(tmp_path, traffic, shape, capacity):
    drafts = "none" if capacity < 100_000 else "suffix"  # in a full pool they evict a little, which no log tells
    log, served = serve(tmp_path, traffic, capacity, shape, speculative_algorithm=drafts)
    result = simulate(read(log), capacity)
    assert result.rows[0].hit_rate == pytest.approx(served, abs=0.002)
    assert (result.ceiling > served + 0.02) == (capacity < 100_000)
    quick = simulate(read(log), capacity, timed=True, step_ms=0.001, tokens_per_s=1e9)
    assert quick.rows[0].hit_rate == pytest.approx(served, abs=0.002)


@pytest.mark.slow
def test_a_server_that_drafts_in_a_full_pool_hits_as_if_that_were_at_most_one_draft_smaller(tmp_path, monkeypatch):
    monkeypatch.setattr(speculation, "RowCost", FreeRows)
    log, served = serve(tmp_path, SMALL, 1000, speculative_num_draft_tokens=15)
    result = simulate(read(log), [1000 - 15, 1000])
    assert "drafted_tokens" in log.read_text() and result.ceiling > served + 0.02
    assert result.rows[0].hit_rate <= served <= result.rows[1].hit_rate


def test_short_chats_agree_to_the_token_in_every_replay(chats):
    log, served = chats
    for options in {}, {"timed": True}, {"policy": "belady"}, {"timed": True, "replicas": 2, "routing": "pooled"}:
        assert simulate(read(log), 10_000, **options).rows[0].hit_rate == served
    assert simulate(log, 10_000, "block16").rows[0].hit_rate < served - 0.05


def test_a_turn_waits_for_the_reply_that_it_holds_however_slow_the_server(chats):
    log, served = chats
    (row,) = simulate(log, 10_000, timed=True, step_ms=1000, load=50).rows
    assert row.hit_rate > served - 0.05  # the first turns now overlap, and share a little less
    assert row.timing.ttft_p99_s < 2.1


def test_requests_that_did_not_overlap_stay_apart_but_a_slow_server_still_queues():
    first, *_ = read(Path(__file__).with_name("log_v1_replies.jsonl"))
    lines = [first | {"time": 1.01 * turn, "duration_s": 1, "tenant": f"t{turn}"} for turn in range(3)]
    for ends_at, next_at in (0.9, 1.01), (1.2, 1.2), (5, 1.01 + 0.5):
        arrivals = Arrivals(
            Trace(read_source([line | {"prepare_s": 0} for line in lines], None)), 1, has_logged_pace=True
        )
        assert arrivals.pop() == (0, 0)
        arrival = None
        while not arrival:
            if arrivals.next_time > ends_at:
                arrivals.finished(0, ends_at)
                ends_at = math.inf
            arrival = arrivals.pop()
        assert arrival == (pytest.approx(next_at), 1)


def test_a_log_needs_no_model_and_shows_its_servers_own_rate(chats):
    log, served = chats
    result = simulate(log)
    assert result.server.hit_rate == result.ceiling == served and result.notes == []
    assert f"The server's own cache hit {served:.1%}, with 200,000 tokens and lru." in repr(result)
    assert result.suggested.capacity_gb == 4 * result.suggested.capacity / 1e9  # the scripted runner's token
    assert simulate(log, result.suggested.capacity * 0.98).rows[0].hit_rate < 0.95 * served <= result.suggested.hit_rate
    assert (result.rows[-1].capacity, result.rows[-1].hit_rate) == (200_000, served)
    assert simulate(log, "0.00004GB").rows[0].capacity == 10_000


def test_a_line_has_digits_only_from_the_block_where_its_hit_ended(chats):
    for line in map(json.loads, chats[0].read_text().splitlines()):
        assert len(base64.b64decode(line["digits"])) == 2 * (
            line["prompt_tokens"] - line.get("cached_tokens", 0) // 16 * 16
        )


def test_the_later_part_of_a_log_and_one_that_an_older_version_began_still_open(chats):
    lines = read(chats[0])
    assert 0.2 < simulate(lines[8:], 10_000).ceiling < chats[1]
    new_fields = "digits", "replies", "prewarms", "server"
    old = [{name: value for name, value in line.items() if name not in new_fields} for line in lines]
    as_old, mixed = simulate(old, 10_000), simulate(old[:8] + [line | {"server": None} for line in lines[8:]], 10_000)
    assert as_old.ceiling < mixed.ceiling < chats[1] and "outputs of 8 of its 16 requests are unknown" in mixed.notes[0]


@pytest.mark.parametrize("log", OLD_LOGS, ids=["sample", "released"])
def test_an_old_log_opens_with_a_note(log):
    result = simulate(log)
    assert "requests are unknown, as an older version logged them" in result.notes[0]
    assert result.suggested.capacity_gb is None and "tokens give 95%" in repr(result)


def test_a_stored_log_with_replies_and_prewarms_is_still_replayed():
    log = Path(__file__).with_name("log_v1_replies.jsonl")
    assert simulate(read(log)).ceiling == simulate(log).server.hit_rate
    assert simulate([line | {"prewarms": []} for line in read(log)]).ceiling < simulate(log).server.hit_rate - 0.05


def test_a_flush_an_abort_and_prompt_logprobs_are_replayed(tmp_path):
    make_config(tmp_path)
    flags = {"model_path": str(tmp_path), "load_format": "dummy", "request_log": str(log := tmp_path / "log")}
    with LiveServer(ScriptedRunner(), **flags) as server:
        for flushes in False, False, True, False:
            if flushes:
                server.run(server.service.flush())
            server.http.post(
                "/generate", json={"input_ids": list(range(100)), "sampling_params": {"max_new_tokens": 2}}
            )
    lines = read(log)
    for timed in False, True:
        assert simulate(lines, 1000, timed=timed).rows[0].hit_rate == 2 * 99 / 400
    assert "flushes that emptied it: 1" in repr(simulate(log, 1000))

    aborted = lines[0] | {"unreached_tokens": 70, "output_tokens": 0, "ttft_s": None}
    aborted["replies"] = [{"tokens": 0, "was_cut": True, "blocks": lines[0]["replies"][0]["blocks"]}]
    assert simulate([aborted, lines[1]], 1000).rows[0].hit_rate == pytest.approx(30 / 200, abs=0.006)
    assert simulate([lines[0], lines[1] | {"score_from": 41}], 1000).rows[0].hit_rate == 40 / 200
    unserved = simulate([lines[0] | {"usage": None}, lines[1]], 1000)
    assert unserved.ceiling == 0 and "never left the queue: 1 of 2" in unserved.notes[0]


def test_a_log_that_lacks_its_start_or_repeats_lines_says_so(chats):
    lines = list(map(json.loads, chats[0].read_text().splitlines()))
    rotated = simulate(lines[8:], 10_000)
    gap = rotated.server.hit_rate - rotated.rows[0].hit_rate
    assert gap > 0.1 and f"its server hit {gap:.1%} of the prompt tokens from requests" in rotated.notes[0]
    assert "3 of its lines repeat others" in simulate(lines + lines[:3], 10_000).notes[0]


def with_drafts(line, drafted, accepted):
    [reply] = line["replies"]
    return line | {"replies": [reply | {"drafted_tokens": drafted, "accepted_tokens": accepted}]}


@pytest.mark.parametrize("drafts_every", [1000, 2])
def test_neither_retries_that_hit_everything_nor_drafts_make_the_server_look_quick(chats, drafts_every):
    lines = []
    for index, line in enumerate(read(chats[0])):
        accepted = line["output_tokens"] // 2 if (index + 1) % drafts_every == 0 else 0
        line = with_drafts(line, accepted, accepted)
        is_retry = index % 4 == 0
        ttft_s = 0.02 if is_retry else 0.02 + line["prompt_tokens"] / 100
        duration_s = ttft_s + 0.02 * (line["output_tokens"] - 1) - 0.01 * accepted
        cached_tokens = line["prompt_tokens"] - 1 if is_retry else 0
        lines.append(
            line | {"cached_tokens": cached_tokens, "prepare_s": 0, "ttft_s": ttft_s, "duration_s": duration_s}
        )
    assert speeds_of(read_source(lines, None).items) == pytest.approx((10, 100))


@pytest.mark.parametrize("is_drafted", [False, True])
def test_a_timed_replay_is_as_quick_as_the_logged_drafts_made_the_reply(chats, is_drafted):
    line = max(read(chats[0]), key=lambda line: line["output_tokens"]) | {"time": 0, "prepare_s": 0}
    accepted = is_drafted * (line["output_tokens"] - 2)
    lines = [with_drafts(line, 2 * accepted, accepted) | {"tenant": name} for name in "ab"]
    (row,) = simulate(lines, 10_000, timed=True, step_ms=1000, tokens_per_s=100, max_running_requests=1).rows
    prefill_s = 1 + line["prompt_tokens"] / 100
    decode_s = 1.01 * (line["output_tokens"] - 1 - accepted) + 2 * accepted / 100
    assert row.timing.ttft_p50_s == pytest.approx(prefill_s + (decode_s + prefill_s) / 2)  # the second one waits


def test_a_capacity_may_be_in_any_unit_of_memory(chats):
    sizes = simulate(chats[0], ["2MB", "3MiB", "0.00001TB"]).rows
    assert [row.capacity_gb for row in sizes] == pytest.approx([0.002, 3 * 2**20 / 1e9, 0.01], rel=0.01)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"digits": "AAAA"}, "its hashes do not fit"),
        ({"replies": [{"tokens": 500}]}, "its hashes do not fit"),
        ({"prewarms": [{"after": "", "tokens": 5, "blocks": "", "digits": ""}]}, "its hashes do not fit"),
        ({"loss": {"reason": "evicted", "tokens_lost": -1, "block": None, "token_offset": 0}}, "a count of tokens"),
        ({"loss": {"reason": "evicted", "tokens_lost": 1, "block": None, "token_offset": 2**40}}, "a count of tokens"),
        ({"unreached_tokens": 10**6}, "a count of tokens"),
        ({"duration_s": -1}, "duration_s, ttft_s and prepare_s"),
    ],
)
def test_a_damaged_line_is_named(chats, fields, message):
    lines = read(chats[0])
    with pytest.raises(TraceError, match=f"line 2: {message}"):
        simulate([lines[0], lines[1] | fields], 1000)


@pytest.mark.parametrize(("drafted", "accepted"), [(0, 1), (500, 500)])
def test_a_line_that_accepts_more_than_it_drafted_or_wrote_is_damaged(chats, drafted, accepted):
    with pytest.raises(TraceError, match="line 1: a count of tokens"):
        simulate([with_drafts(read(chats[0])[0], drafted, accepted)], 1000)
