"""What callers and operators see of drafts, against what the runner was asked to do."""

import json
import logging
from types import SimpleNamespace

import pytest
from prometheus_client.parser import text_string_to_metric_families

from runtime.scheduling import speculation
from tests.support.chats import HELLO, events_of, openai_client, prose, text
from tests.support.dashboard import data, keyed_flags
from tests.support.drafters import FreeRows
from tests.support.scoring_runner import ScoringRunner, logprob_of
from tests.support.server import LiveServer, wait_until

FILE = prose("file", 60)
EDITED = FILE.replace(" fox ", " Hello! ", 1)


class CountingRunner(ScoringRunner):
    num_steps = 0
    num_drafted = 0

    def launch(self, step):
        entries = step.sampled.tolist()
        self.num_steps += len(set(entries))
        self.num_drafted += len(entries) - len(set(entries))
        return super().launch(step)


@pytest.fixture(scope="module")
def _drafting(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("drafts")
    flags = keyed_flags(tiny_model, folder) | {"disable_prewarm": True, "request_log": folder / "log"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(speculation, "RowCost", FreeRows)
        server = LiveServer(CountingRunner(context_length=1024), **flags)
    with server, openai_client(server, "acme-key") as server.gpt:
        server.http.headers["x-api-key"] = "acme-key"
        server.log = folder / "log"
        yield server


@pytest.fixture
def server(_drafting):
    _drafting.say(EDITED)
    _drafting.runner.num_steps = _drafting.runner.num_drafted = 0
    yield _drafting
    _drafting.check_idle()
    _drafting.run(_drafting.service.flush())


def generate(server, stream=False, **params):
    body = {"text": FILE, "stream": stream, "return_logprob": True, "sampling_params": {"max_new_tokens": 500} | params}
    response = server.http.post("/generate", json=body).raise_for_status()
    return events_of(response) if stream else response.json()


def chat(server, content, **params):
    prediction = {"type": "content", "content": content}
    return server.gpt.chat.completions.create(model="any", messages=HELLO, prediction=prediction, **params)


def counts(usage):
    details = usage.completion_tokens_details
    return details.accepted_prediction_tokens, details.rejected_prediction_tokens


def num_tokens(server, text):
    return len(server.service.codec.tokenizer.encode(text))


def metrics(server):
    page = server.http.get("/metrics", headers={"x-api-key": "admin-key"}).text
    return {sample.name: sample.value for family in text_string_to_metric_families(page) for sample in family.samples}


def test_meta_info_counts_the_steps_and_drafts_that_ran(server):
    replies = generate(server, n=2)
    metas = [reply["meta_info"] for reply in replies]
    assert sum(meta["spec_verify_ct"] for meta in metas) == server.runner.num_steps
    assert sum(meta["spec_num_proposed_drafts"] for meta in metas) == server.runner.num_drafted
    for reply, meta in zip(replies, metas, strict=True):
        steps, accepted, histogram = (
            meta["spec_verify_ct"],
            meta["spec_num_correct_drafts"],
            meta["spec_correct_drafts_histogram"],
        )
        assert reply["text"] == EDITED and steps + accepted == meta["completion_tokens"] > 2 * steps
        assert (sum(histogram), sum(length * count for length, count in enumerate(histogram))) == (steps, accepted)
        assert meta["spec_accept_length"] == meta["completion_tokens"] / steps
        assert meta["spec_accept_rate"] == accepted / meta["spec_num_proposed_drafts"] < 1
        assert (meta["spec_accept_token_num"], meta["spec_draft_token_num"]) == (
            accepted,
            meta["spec_num_proposed_drafts"],
        )


def test_a_stream_has_the_steps_so_far_and_a_logprob_for_each_token(server):
    server.runner.step_s = 0.003
    chunks = generate(server, stream=True)
    server.runner.step_s = 0
    steps = [chunk["meta_info"]["spec_verify_ct"] for chunk in chunks]
    assert steps == sorted(steps) and steps[-1] == server.runner.num_steps
    for chunk in chunks:
        assert 0 < chunk["meta_info"]["spec_verify_ct"] <= len(chunk["output_ids"])
        logprobs = chunk["meta_info"]["output_token_logprobs"]
        assert logprobs == [[logprob_of(token), token, None] for token in chunk["output_ids"]]


def test_a_stop_string_inside_a_step_hides_the_rest_of_that_step(server):
    server.say("ABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789")
    script = server.runner.script
    stop = server.service.codec.tokenizer.decode(script[20:22])
    for length in range(2):  # the first reply is the source of the second's drafts
        reply = generate(server, stop=[stop][:length])
    meta = reply["meta_info"]
    assert reply["output_ids"] == script[:22] and meta["finish_reason"] == {"type": "stop", "matched": stop}
    assert meta["spec_verify_ct"] + meta["spec_num_correct_drafts"] == meta["completion_tokens"] == 22
    assert meta["spec_verify_ct"] < 11


def test_a_log_line_has_the_steps_of_seen_and_unseen_tokens(server, caplog):
    with caplog.at_level(logging.INFO, "radixserve"):
        meta = generate(server, stop=FILE[60:80], max_new_tokens=499)["meta_info"]
        server.check_idle()
    told = meta["spec_verify_ct"], meta["spec_num_proposed_drafts"], meta["spec_num_correct_drafts"]
    assert "steps={} drafted={} accepted={} ".format(*told) in caplog.text
    wait_until(lambda: server.service._request_log._num_written == server.service._request_log._num_records)
    [reply] = json.loads(server.log.read_text().splitlines()[-1])["replies"]
    assert reply["tokens"] + reply["unseen_tokens"] - reply["accepted_tokens"] == server.runner.num_steps
    assert reply["drafted_tokens"] == server.runner.num_drafted


def test_operators_see_all_drafts_and_a_tenant_only_its_own(server):
    before, own_before = metrics(server), data(server, "acme-key")["total"]
    meta = generate(server)["meta_info"]
    server.check_idle()
    after, own = metrics(server), data(server, "acme-key")["total"]
    told = meta["spec_verify_ct"], meta["spec_num_proposed_drafts"], meta["spec_num_correct_drafts"]
    assert tuple(own[name] - own_before[name] for name in ("steps", "drafted", "accepted")) == told
    names = "draft_steps", "drafted_tokens", "accepted_draft_tokens"
    drafts, *tokens = (after[f"radixserve:{name}_total"] - before[f"radixserve:{name}_total"] for name in names)
    assert 0 < drafts < told[0] and tuple(tokens) == told[1:]

    total = data(server, "admin-key")["total"]
    gauges = {
        "accept_length": 1 + total["accepted"] / total["steps"],
        "accept_rate": total["accepted"] / total["drafted"],
    }
    assert {name: after[f"sglang:spec_{name}"] for name in gauges} == pytest.approx(gauges)
    admin = {"x-api-key": "admin-key"}
    assert server.http.get("/v1/loads", headers=admin).json()["loads"][0]["speculative"] == pytest.approx(gauges)
    assert "speculative" not in server.http.get("/v1/loads?include=core", headers=admin).text
    assert "sglang_spec_accept_rate{" in server.http.get("/v1/loads?format=prometheus", headers=admin).text

    other = data(server, "globex-key")
    assert [other[part][name] for part in ("total", "recent") for name in ("steps", "drafted", "accepted")] == [0] * 6
    assert "draft" not in json.dumps([other["pool"], other["owners"]])
    assert {server.http.get(path).status_code for path in ("/metrics", "/v1/loads", "/cache/stats")} == {403}


def test_a_right_prediction_saves_steps_and_changes_neither_text_nor_bill(server):
    plain = server.gpt.chat.completions.create(model="any", messages=HELLO)
    plain_steps = server.runner.num_steps
    server.run(server.service.flush())
    reply = chat(server, [text(EDITED[:33]), text(EDITED[33:])])
    assert reply.choices[0].message.content == EDITED and plain.usage.completion_tokens_details is None
    assert server.runner.num_steps - plain_steps < plain_steps / 3
    assert counts(reply.usage) == (num_tokens(server, EDITED), 0)
    assert reply.usage.total_tokens == plain.usage.total_tokens


def test_the_counts_follow_an_edit_and_add_up_over_choices_in_a_stream_too(server):
    usage = chat(server, FILE).usage
    accepted, rejected = counts(usage)
    assert (accepted, rejected) == (num_tokens(server, FILE) - rejected, num_tokens(server, " fox"))
    assert usage.completion_tokens == len(server.runner.script)
    *_, last = chat(server, FILE, n=3, stream=True, stream_options={"include_usage": True})
    assert counts(last.usage) == (3 * accepted, 3 * rejected)
    assert counts(chat(server, FILE, max_tokens=5).usage) == (5, accepted + rejected - 5)
    assert counts(chat(server, "").usage) == (0, 0)


def test_a_prediction_beyond_the_context_is_cut_with_a_notice(server):
    usage = chat(server, "<|im_end|>\U0001f600" * 5000).usage
    assert counts(usage) == (0, 1024) and "only its first 1,024 tokens" in usage.engine["notice"]


def test_the_core_gets_no_id_that_the_model_lacks(server, monkeypatch):
    ids = server.service.codec.tokenizer.encode(FILE)
    monkeypatch.setattr(server.service, "model", SimpleNamespace(vocab_size=max(ids)))
    assert sum(counts(chat(server, FILE).usage)) == len(ids) - ids.count(max(ids))


@pytest.mark.parametrize(
    "prediction",
    ["a", {"content": "a"}, {"type": "content"}, {"type": "content", "content": [{"type": "image_url", "text": ""}]}],
)
def test_a_malformed_prediction_is_refused_by_name(server, prediction):
    response = server.http.post("/v1/chat/completions", json={"messages": HELLO, "prediction": prediction})
    assert response.status_code == 400 and "prediction" in response.json()["error"]["message"]


def test_with_drafts_off_each_token_takes_a_step_and_a_prediction_gets_a_notice(server, tiny_model):
    def flags(server):
        info = server.http.get("/server_info").json()
        return info["speculative_algorithm"], info["speculative_num_draft_tokens"]

    with (
        LiveServer(CountingRunner(), model=tiny_model, speculative_algorithm="none") as off,
        openai_client(off) as off.gpt,
    ):
        off.say(FILE)
        meta = generate(off)["meta_info"]
        assert meta["spec_verify_ct"] == meta["completion_tokens"] and "spec_accept_rate" not in meta
        usage = chat(off, FILE).usage
        assert counts(usage) == (0, 0) and "--speculative-algorithm" in usage.engine["notice"]
        assert (flags(off), flags(server)) == (("none", 0), ("suffix", 15))
