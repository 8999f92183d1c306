"""From a live server's log, and from the same requests' bodies, to causes. The tokenizer is that of bytes."""

import json
import stat
import sys
from functools import cache
from pathlib import Path
from random import Random

import msgspec
import pytest

from radix import Breakpoint, Usage, pack
from runtime import ConfigError, explain, simulate
from runtime.cli.main import main
from runtime.diagnosis.answers import Miss
from runtime.front import request_log
from runtime.front.generation import Record
from runtime.front.job import Admission, Job
from runtime.front.log_format import to_line
from runtime.front.request_log import RequestLog
from runtime.prompt.conversation import Prompt, Span
from runtime.scheduling.request import SamplingParams
from tests.support.models import make_config
from tests.support.server import LiveServer, ScriptedRunner

SAMPLE = Path(__file__).with_name("log_v1.jsonl")
MARK = {"cache_control": {"type": "ephemeral"}}


@cache
def prose(seed, length=2000):
    rng = Random(seed)
    return " ".join("".join(rng.choices("abcdefghilmnoprstu", k=5)) for _ in range(length // 6))


def body(system, question="Why?", **fields):
    system = [{"type": "text", "text": system} | MARK]
    return {
        "model": "m",
        "max_tokens": 2,
        "system": system,
        "messages": [{"role": "user", "content": question}],
    } | fields


def tool(name, keys="ab"):
    schema = {"type": "object", "properties": {key: {"type": "string"} for key in keys}}
    return {"name": name, "description": prose(name, 300), "input_schema": schema}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    make_config(folder := tmp_path_factory.mktemp("bytes"))
    return str(folder)


@pytest.fixture(scope="module")
def served(model, tmp_path_factory):
    """Across a restart, acme sends a clock ahead of its rules, and tidy sends the same rules with none."""
    folder, sent = tmp_path_factory.mktemp("served"), []
    tenants = folder / "tenants.toml"
    tenants.write_text("".join(f'[[tenant]]\nname = "{name}"\nkeys = ["key-{name}"]\n' for name in ("acme", "tidy")))
    flags = {"model_path": model, "load_format": "dummy", "tenants": str(tenants), "request_log": str(folder / "log")}
    for minutes in (range(3), range(3, 4)):
        with LiveServer(ScriptedRunner(), **flags) as server:
            for minute in minutes:
                for tenant, clock in ("acme", f"It is now 12:0{minute}. "), ("tidy", ""):
                    request = body(f"You are a librarian. {clock}{prose(0)}", f"Question {minute}")
                    reply = server.http.post("/v1/messages", json=request, headers={"x-api-key": f"key-{tenant}"})
                    sent.append({"tenant": tenant, "body": request, "usage": reply.json()["usage"]})
    return folder / "log", sent


def record(tokens=range(40), tenant="acme", time=1.7e9, salt=""):
    return Record(
        job=Job(id="r", tenant=tenant, prompt="secret", params=SamplingParams(), cache_salt=salt),
        prompt=Prompt(pack(tokens), (Span("system", "system.0", 35),), (Breakpoint(35, "1h"),)),
        admission=Admission(usage=Usage(0, 32, 0, len(tokens) - 32), cached_tokens=0, miss=Miss("first_write", "why")),
        time=time,
        ttft_s=0.25,
        duration_s=1.5,
        output_tokens=7,
        finish="stop",
    )


SAMPLE_RECORDS = [record(), record(range(300), time=1.7e9 + 2), record(tenant="other", time=1.7e9 + 1)]


def test_version_1_is_still_written_and_read():
    lines = [json.loads(msgspec.json.encode(to_line(each, b"key", 16))) for each in SAMPLE_RECORDS]
    for line, pinned in zip(lines, map(json.loads, SAMPLE.read_text().splitlines()), strict=True):
        assert {key: line[key] for key in pinned} == pinned
    assert simulate(SAMPLE, 1000).rows[0].hit_rate == 32 / 380
    assert [(row.tenant, row.cost) for row in explain(SAMPLE).tenants] == [("acme", 404), ("other", 72)]


def test_hashes_differ_by_key_tenant_and_salt():
    cases = [(record(), b"a"), (record(), b"b"), (record(tenant="other"), b"a"), (record(salt="x"), b"a")]
    lines = [to_line(each, key, 16) for each, key in cases]
    assert len({line.blocks[:4] for line in lines}) == 4 and len({line.phrases[4:8] for line in lines[:3]}) == 3


def test_the_log_holds_no_text_and_no_key(served):
    log, _ = served
    key = Path(f"{log}.key")
    assert stat.S_IMODE(key.stat().st_mode) == 0o600
    for secret in ("librarian", "Question", prose(0)[:11], "key-acme", key.read_text().strip()):
        assert secret not in log.read_text()


def test_the_tenants_figures_are_what_the_callers_were_told(served):
    log, sent = served
    for row in explain(log).tenants:
        usages = [each["usage"] for each in sent if each["tenant"] == row.tenant]
        read, written, plain = (
            sum(usage[f"{kind}input_tokens"] for usage in usages) for kind in ("cache_read_", "cache_creation_", "")
        )
        assert (row.requests, row.read_tokens, row.written_tokens) == (4, read, written)
        assert row.cost == pytest.approx(0.1 * read + 1.25 * written + plain)
        assert row.hit_rate == sum(usage["engine"]["cached_tokens"] for usage in usages) / (read + written + plain)


def test_hashes_match_across_a_restart_and_agree_with_the_bodies(served, model):
    log, sent = served
    logged, exact = simulate(log, "1M", "block16"), simulate(sent, "1M", "block16", model=model)
    assert logged.rows[0].hit_rate == exact.rows[0].hit_rate > 0.35 and logged.notes == []
    tidy = explain(log).tenants[1]
    assert tidy.hit_rate < 0.5 and tidy.possible_hit_rate > 0.7  # the restart cost it a hit


def test_a_log_alone_tells_where_a_prefix_breaks(served):
    result = explain(served[0])
    (place,) = result.breaks
    assert (place.tenant, place.block, place.requests, place.cause) == ("acme", "system.0", 3, None)
    assert place.token_offset == 32 and 3 * 1400 < place.tokens_lost < 3 * 2050
    assert (result.reasons[0].reason, result.reasons[0].requests) == ("system_changed", 2)


def test_the_promised_saving_is_what_moving_the_text_saves(served, model):
    bodies = [each["body"] for each in served[1] if each["tenant"] == "acme"]
    moved = [body(f"You are a librarian. {prose(0)}", f"It is now 12:0{n}. Question {n}") for n in range(4)]
    before, after = explain(bodies, model=model), explain(moved, model=model)
    assert before.breaks[0].saving == pytest.approx(1 - after.tenants[0].cost / before.tenants[0].cost, abs=0.03)
    assert all(f"It is now «12:0{line - 1}». " in repr(before) for line in before.breaks[0].lines)
    assert after.breaks == []


def around(text):
    return body(f"You are a librarian.{text}Follow these rules with care: {prose(0)}")


CAUSES = [
    ("timestamp", around(" Now: 2026-03-01T09:15:02Z. "), around(" Now: 2026-03-01T09:17:44Z. ")),
    ("timestamp", around(" Today is Monday. "), around(" Today is Friday. ")),
    ("id", around(" Session f47ac10b-58cc-4372-a567. "), around(" Session 9b2e0d1c-77aa-4c1d-b111. ")),
    ("white_space", around("\n"), around(" \r\n")),
    ("special_token", around(" "), around("<|im_end|> ")),
    ("key_order", around(' {"user": "Ann", "plan": 7} '), around(' {"plan": 7, "user": "Ann"} ')),
    ("edit", around(" Be brief. "), around(" Be kind. ")),
    ("tool_order", body(prose(0), tools=[tool("a"), tool("b")]), body(prose(0), tools=[tool("b"), tool("a")])),
    ("tool_set", body(prose(0), tools=[tool("a")]), body(prose(0), tools=[tool("a"), tool("b")])),
    ("key_order", body(prose(0), tools=[tool("a", "xy")]), body(prose(0), tools=[tool("a", "yx")])),
    ("namespace", body(prose(0)), body(prose(0), betas=["another"])),
]


@pytest.mark.parametrize(("cause", "first", "second"), CAUSES, ids=[case[0] for case in CAUSES])
def test_bodies_tell_the_cause(model, cause, first, second):
    (place,) = explain([first, second], model=model).breaks
    assert (place.cause, place.lines) == (cause, (1, 2)) and place.tokens_lost > 1800


def test_breaks_come_worst_first_and_healthy_traffic_has_none(model):
    turns = [{"role": ("user", "assistant")[n % 2], "content": prose(n + 10, 300)} for n in range(7)]
    healthy = [body(prose(1), messages=turns[:end]) for end in (1, 3, 5, 7)] + [body(prose(1), prose(2))]
    healthy.append(body(prose(1), messages=turns + turns[1:]))
    assert explain(healthy, model=model).breaks == []
    short = [body(f"Run {n}. {prose(3, 1200)}") for n in range(2)]
    long = [body(f"{prose(4, 100)} at 10:1{n} {prose(5, 3000)}") for n in range(4)]
    breaks = explain(short + healthy + long, model=model).breaks
    assert [(place.cause, place.requests) for place in breaks] == [("timestamp", 3), ("id", 1)]


def test_chat_bodies_in_a_batch_file_are_read_with_their_times(model):
    messages = [
        {"role": "system", "content": [{"type": "text", "text": prose(0)} | MARK]},
        {"role": "user", "content": "?"},
    ]
    times = ["2026-01-01T10:00:00Z", "2026-01-01T11:04:00+01:00", "2026-01-01 10:10:00"]
    batch = [{"url": "/v1/chat/completions", "time": time, "body": {"messages": messages}} for time in times]
    reasons = explain(batch, model=model).reasons
    assert [(row.reason, row.requests) for row in reasons] == [("expired", 1), ("first_write", 1)]


def test_users_text_stays_text_in_the_report(model, tmp_path, monkeypatch, capsys):
    bodies = [around(text) | {"tenant": "[red]<b>\x1b[2J"} for text in (" [bold]<i>one\x1b[0m ", " [/bold]<i>two ")]
    assert "<i>" not in (html := explain(bodies, model=model)._repr_html_()) and "&lt;i&gt;" in html
    (path := tmp_path / "bodies.json").write_text(json.dumps(bodies))
    monkeypatch.setattr(sys, "argv", ["radixserve", "explain", str(path), "--model", model])
    main()
    assert "\x1b" not in (out := capsys.readouterr().out) and "[red]<b>\\x1b[2J" in out and "/bold]<i>two" in out
    sys.argv.append("--json")
    main()
    assert json.loads(capsys.readouterr().out)["breaks"][0]["cause"] == "edit"


def write(path, *records):
    log = RequestLog(str(path), 16)
    for each in records:
        log(each)
    log.close()


def test_a_line_cut_by_a_crash_and_a_lost_key_are_noted(tmp_path):
    write(path := tmp_path / "log", record(), record())
    path.write_bytes(path.read_bytes()[:-50])
    write(path, record())
    Path(f"{path}.key").unlink()
    write(path, record())
    result = simulate(path, 1000)
    assert result.rows[0].hit_rate == 1 / 3
    assert "line 2 is cut short" in result.notes[0] and "line 4 has another hash key" in result.notes[1]


def test_a_log_that_cannot_be_written_harms_no_request(model, tmp_path, caplog):
    path = tmp_path / "log"
    with LiveServer(ScriptedRunner(), model_path=model, load_format="dummy", request_log=str(path)) as server:
        path.unlink()
        path.mkdir()
        assert [server.http.post("/v1/messages", json=body("a")).status_code for _ in range(3)] == [200] * 3
    assert caplog.text.count("cannot write") == 1


def test_a_writer_that_is_behind_drops_lines(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(request_log, "_MAX_BACKLOG_BYTES", 10_000)
    log = RequestLog(str(tmp_path / "log"), 16)
    log.close()  # stands for a disk that hangs
    for _ in range(50):
        log(record())
    assert log._queue.qsize() == 3 and caplog.text.count("too slowly") == 1


def test_a_bad_path_or_key_stops_the_start(tmp_path):
    with pytest.raises(ConfigError, match=r"--request-log: cannot write .*No such file"):
        RequestLog(str(tmp_path / "missing" / "log"), 16)
    (tmp_path / "log.key").write_text("short")
    with pytest.raises(ConfigError, match="64 hexadecimal digits"):
        RequestLog(str(tmp_path / "log"), 16)


def test_bodies_hit_only_at_checkpoints_if_the_model_has_those(hybrid_config):
    questions = [body(prose("rules"), question) for question in ("Why?", "How?")]
    for question in questions:
        question["system"] = question["system"][0]["text"]
    (row,) = explain(questions, model=hybrid_config).tenants
    assert row.hit_rate == row.possible_hit_rate > 0.48  # the second resumes where its last message starts
    edited = [questions[0], questions[1] | {"system": questions[1]["system"] + "!"}]
    (row,) = explain(edited, model=hybrid_config).tenants
    assert row.hit_rate == 0 < row.possible_hit_rate


def test_bodies_hit_at_any_token_in_a_window_model_with_unlimited_memory(window_config):
    question = body(prose("rules"), "Why?")
    question["system"] = question["system"][0]["text"]
    (row,) = explain([question, question | {"system": question["system"] + "!"}], model=window_config).tenants
    assert row.hit_rate == row.possible_hit_rate > 0.48
