"""Times in every usual unit, and request bodies that cannot be read."""

import json
import sys
from datetime import UTC, datetime
from pathlib import Path

import pytest

from runtime import ConfigError, TraceError, explain, simulate
from runtime.analysis.traces.sources import read_source
from runtime.cli.main import main
from tests.support.models import make_config, write_tokenizer

LOG_LINE = json.loads(Path(__file__).with_name("log_v1.jsonl").read_text().splitlines()[0])
BODY = {"max_tokens": 1, "messages": [{"role": "user", "content": "Hello"}]}
RECORDS = {
    "mooncake": lambda time: {"timestamp": time, "input_length": 2048, "hash_ids": [1, 2, 3, 4]},
    "log": lambda time: LOG_LINE | {"time": time},
    "body, time": lambda time: {"time": time, "body": BODY},
    "body, timestamp": lambda time: BODY | {"timestamp": time},
}
PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
NOW = 1_767_225_600
SECONDS = [0, 30, 60, 400]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    make_config(folder := tmp_path_factory.mktemp("model"))
    write_tokenizer(folder)
    return str(folder)


@pytest.fixture
def times_of(model):
    def times_of(kind, times, unit=None):
        source = read_source(list(map(RECORDS[kind], times)), model, time_unit=unit)
        return pytest.approx([item.time_s for item in source.items], rel=0, abs=1e-3), source.notes

    return times_of


@pytest.mark.parametrize("kind", RECORDS)
def test_times_since_the_epoch_need_no_unit(times_of, kind):
    seconds = [NOW + each for each in SECONDS]
    forms = [[each * factor for each in seconds] for factor in PER_SECOND.values()]
    forms.append([str(each * 10**6) for each in seconds])
    forms.append([datetime.fromtimestamp(each, UTC).isoformat().replace("+00:00", "Z") for each in seconds])
    forms.append([each * factor for each, factor in zip(seconds, PER_SECOND.values(), strict=True)])
    for times in forms:
        assert times_of(kind, times) == (seconds, [])


@pytest.mark.parametrize("kind", RECORDS)
def test_small_times_take_the_unit_that_is_given_and_else_a_wrong_guess_is_named(times_of, kind):
    for unit, factor in PER_SECOND.items():
        times = [each * factor for each in SECONDS]
        assert times_of(kind, times, unit) == (SECONDS, [])
        guessed, notes = times_of(kind, times)
        assert guessed == SECONDS or "give --time-unit" in notes[0]


def test_the_released_readings_of_small_times_stay(times_of):
    ms = [1000 * each for each in SECONDS]
    assert times_of("mooncake", ms) == (SECONDS, []) == times_of("log", SECONDS)
    for guessed, (note,) in times_of("body, timestamp", ms), times_of("body, time", SECONDS):
        assert guessed == SECONDS and "ambiguous" in note and "span 6.7 minutes" in note


def test_a_file_has_one_unit_even_where_its_times_pass_through_those_of_the_epoch(times_of):
    assert times_of("body, timestamp", [9e8, 1.1e9])[0] == [9e5, 1.1e6]
    guessed, (note,) = times_of("body, time", [1.5e9, 1.6e9, 1.7e9])  # a clock of microseconds since the start
    assert guessed == [1500, 1600, 1700] and "read as microseconds" in note


def test_a_log_whose_numbers_were_saved_as_text_is_read():
    as_text = {name: str(value) if type(value) in (int, float) else value for name, value in LOG_LINE.items()}
    assert simulate([as_text] * 2, 1000).rows == simulate([LOG_LINE] * 2, 1000).rows


def test_microseconds_give_the_bill_that_seconds_give():
    (row,) = simulate([RECORDS["mooncake"]((NOW + 60 * turn) * 10**6) for turn in range(12)], "1M", bills=True).rows
    assert row.bill["5m"] == pytest.approx((1.25 + 11 * 0.1) / 12)
    with pytest.raises(ConfigError, match="--time-unit must be s, ms, us, ns, not 'h'"):
        simulate([[1]], time_unit="h")


SEARCH = BODY | {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
UNREADABLE = [
    {"prompt": "another route"},
    SEARCH,
    SEARCH | {"system": "Search."},
    {"input": "a", "previous_response_id": "resp_1"},
    {"messages": [{"role": "\x1b[2J", "content": "Hi"}]},
    BODY | {"tenant": 5},
    BODY | {"time": "yesterday"},
    None,
]


def test_bodies_that_cannot_be_read_are_counted_by_cause_and_the_rest_is_reported(model):
    bodies = [*UNREADABLE[:3], BODY, *UNREADABLE[3:], BODY]
    result = simulate(bodies, 1000, model=model)
    assert result.rows == simulate([BODY, BODY], 1000, model=model).rows
    total, *causes = result.notes
    assert total.startswith("skipped 8 of 10 request bodies") and len(causes) == 6
    assert "2 at lines 2, 3: tools.0.type: 'web_search_20250305'" in causes[1] and "\x1b" not in "".join(causes)
    explained = explain(bodies, model=model)
    assert explained.tenants[0].requests == 2 and explained.notes[:7] == result.notes


@pytest.mark.parametrize("damage", ["502 Bad Gateway", '{"messages": [{"content": "AAA', "[]"])
def test_a_damaged_line_among_bodies_is_skipped(model, tmp_path, damage):
    good = json.dumps(BODY | {"v": 2})  # a gateway's own version does not make it a line of our log
    (path := tmp_path / "bodies").write_text("\n".join(["Exported today", good, damage, good]))
    result = simulate(path, 1000, model=model)
    assert result.num_requests == explain(path, model=model).tenants[0].requests == 2
    assert "skipped 2 of 4 request bodies, which cannot be read" in result.notes


def test_bodies_that_are_counted_in_bytes_say_so(tmp_path):
    make_config(tmp_path)
    assert "each byte counts as a token" in simulate([BODY], 1000, model=str(tmp_path)).notes[0]


@pytest.mark.parametrize("image", [IMAGE, {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}])
def test_a_templates_refusal_is_a_cause_and_a_screenshot_is_counted(tmp_path, monkeypatch, capsys, image):
    make_config(tmp_path)
    (tmp_path / "chat_template.jinja").write_text(
        "{% for m in messages %}{% if 'secret' in m.content %}{{ raise_exception('No secrets') }}{% endif %}"
        "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    )
    bodies = [BODY | {"messages": [{"role": "user", "content": content}]} for content in ("Hi", "A secret", [image])]
    (path := tmp_path / "bodies").write_text(json.dumps(bodies, indent=1))
    monkeypatch.setattr(sys, "argv", ["radixserve", "simulate", str(path), "--model", str(tmp_path), "--json"])
    main()
    out, err = capsys.readouterr()
    assert json.loads(out) and "skipped 1 of 3" in err and "No secrets" in err
    assert "changed, as the server would, 1 at line" in err and "cannot see images" in err


@pytest.mark.parametrize("command", [simulate, explain])
def test_a_file_with_nothing_left_names_the_causes(model, command):
    with pytest.raises(TraceError, match=r"no request body can be read: 2 at lines 2, 3: .*web_search.*previous_resp"):
        command(UNREADABLE[:4], model=model)
