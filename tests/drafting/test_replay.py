"""`python -m bench.speculation replay`: its counts, and what it says about a bad file."""

import json
import shutil

import pytest

from bench.speculation.replay import Recorded, main, read_trace, replay
from tests.support.guessing import noise

LINE = json.dumps({"group": "g", "input": "Hello", "output": "the fox and the dog " * 9, "conversation": 1})


def test_a_repeat_is_counted_as_a_scheduler_would_run_it_and_a_group_is_a_tenant():
    totals = replay([Recorded(tenant, [1], noise(1, 25)) for tenant in "aab"], max_draft=8)
    # The repeat takes steps of 9, 9 and 7 tokens. Its last draft has 7, of which the last is the step's own token.
    assert totals["a"] == {"requests": 2, "tokens": 50, "steps": 25 + 3, "drafted": 23, "accepted": 22}
    assert totals["b"] == {"requests": 1, "tokens": 25, "steps": 25, "drafted": 0, "accepted": 0}


@pytest.mark.parametrize("content", [f"{LINE}\n{LINE}", f"\ufeff{LINE}\r\n\r\n{LINE}\r\n"])
def test_json_has_the_counts(content, tiny_model, tmp_path, capsys):
    (tmp_path / "trace").write_bytes(content.encode())
    main(tmp_path / "trace", model=str(tiny_model), json=True)
    figures = json.loads(capsys.readouterr().out)
    assert figures["requests"] == figures["groups"]["g"]["requests"] == 2
    assert figures["tokens_per_step"] == figures["tokens"] / (figures["tokens"] - figures["accepted"]) > 3


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read .*: No such file"),
        (b"\n", "nothing to replay"),
        (LINE.encode("utf-16"), "not UTF-8"),
        (f"{LINE}\n{LINE[:-9]}".encode(), "line 2: .*truncated"),
        (b'{"group": "g", "input": ""}', "line 1: .*missing required field `output`"),
        (f"[{LINE}]".encode(), "line 1: .*each line must be a JSON object"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(content, message, tmp_path):
    if content is not None:
        (tmp_path / "trace").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        read_trace(tmp_path / "trace")


@pytest.mark.parametrize(
    ("options", "message"), [({"max_draft": -1}, "0 and 64"), ({"max_draft": 65}, "0 and 64"), ({}, "tokenizer.json")]
)
def test_a_bad_option_is_refused_with_its_cause(options, message, tiny_model, tmp_path):
    shutil.copy(tiny_model / "config.json", tmp_path)
    (tmp_path / "trace").write_text(LINE)
    with pytest.raises(SystemExit, match=message):
        main(tmp_path / "trace", model=str(tmp_path), **options)


def test_a_group_keeps_to_its_row_of_the_table(tiny_model, tmp_path, capsys):
    (tmp_path / "trace").write_text(json.dumps({"group": "a\n\x1b[31m", "input": "", "output": "b"}))
    main(tmp_path / "trace", model=str(tiny_model))
    assert capsys.readouterr().out.splitlines()[2].startswith(r"| 'a\n\x1b[31m' | 1 |")
