"""Traces as people really save them."""

import bz2
import gzip
import json
import lzma

import pytest

from runtime import TraceError, simulate

RECORDS = [
    {"timestamp": 1000 * index, "input_length": 512 * len(ids) - 12, "output_length": 3, "hash_ids": ids}
    for index, ids in enumerate([[1, 2], [1, 3], [4, 5], [1, 3], [4, 5]])
]
LINES = [json.dumps(record) for record in RECORDS]
TEXT = "\n".join(LINES) + "\n"
HIT_RATE = (512 + 1012 + 1012) / (5 * 1012)


@pytest.fixture
def replay(tmp_path):
    def replay(content, capacity=10_000, **options):
        (path := tmp_path / "trace").write_bytes(content.encode() if isinstance(content, str) else content)
        return simulate(path, capacity, **options)

    return replay


FORMS = {
    "plain": TEXT,
    "no final newline": TEXT.strip(),
    "BOM and CRLF": "\ufeff" + TEXT.replace("\n", "\r\n"),
    "CR": TEXT.replace("\n", "\r"),
    "joined files, each with a BOM": "".join(f"\ufeff{line}\n" for line in LINES),
    "blank lines": "\n \n" + TEXT.replace("\n", " \n\n"),
    "commas": TEXT.replace("\n", ",\n"),
    "UTF-16": TEXT.encode("utf-16"),
    "UTF-16 with no BOM": TEXT.encode("utf-16-be"),
    "gzip": gzip.compress(TEXT.encode("utf-8-sig")),
    "bzip2": bz2.compress(TEXT.encode()),
    "xz": lzma.compress(TEXT.encode()),
    "array": json.dumps(RECORDS),
    "indented array": json.dumps(RECORDS, indent=2),
    "indented objects": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "numbers as text or floats": TEXT.replace(": 1012", ': "1012"', 2).replace(": 1012", ": 1012.0"),
    "ids as text": "\n".join(json.dumps(r | {"hash_ids": [f"h{id}" for id in r["hash_ids"]]}) for r in RECORDS),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_result(replay, form):
    result = replay(FORMS[form])
    assert (result.rows[0].hit_rate, result.notes) == (HIT_RATE, [])


@pytest.mark.parametrize("head", [TEXT, "[\n" + TEXT.replace("\n", ",\n").strip()], ids=["lines", "array"])
def test_a_last_record_cut_anywhere_is_skipped_with_a_note(replay, head):
    for length in range(1, len(LINES[0])):
        result = replay(head + LINES[0][:length])
        assert result.rows[0].hit_rate == HIT_RATE and "line 6 is cut short" in result.notes[0]


def test_compressed_data_that_is_cut_short_is_noted(replay):
    result = replay(gzip.compress(TEXT.encode())[:-6])
    assert result.rows[0].hit_rate == HIT_RATE and "cut short" in result.notes[0]


def test_unsorted_times_are_noted_or_sorted(replay):
    shuffled = "\n".join(LINES[index] for index in (2, 4, 0, 1, 3))
    as_saved = replay(shuffled, 1012)
    assert "line 3 has an earlier timestamp than line 2" in as_saved.notes[0]
    assert as_saved.rows != replay(TEXT, 1012).rows == replay(shuffled, 1012, sort=True).rows
    assert replay(shuffled, 1100, timed=True) == replay(TEXT, 1100, timed=True)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\n\n", "holds no requests"),
        ("[]", "holds no requests"),
        ("timestamp,input_length\n0,5\n", "line 1 is not valid JSON"),
        (TEXT + LINES[0][:30] + "\n" + TEXT, "line 6 is not valid JSON"),
        (TEXT + "{'timestamp': 1}", "line 6 is not valid JSON"),
        (json.dumps(RECORDS, indent=1).replace('"output_length": 3,', '"output_length": 3', 1), "line 6 is not"),
        (TEXT + '{"hash_ids": [1]}', "line 6: Object missing required field `input_length`"),
        (TEXT + LINES[0].replace("1012", "-5"), r"line 6: Expected `int` >= 0 - at `\$.input_length`"),
        (TEXT + LINES[0].replace("1012", "5000"), "line 6: an input_length of 5000 takes 10 hash_ids"),
        (TEXT + LINES[0].replace('"timestamp": 0', '"timestamp": NaN'), "line 6: the time is nan"),
        (TEXT + LINES[0].replace('"timestamp": 0,', ""), "only one of lines 1 and 6 has a time"),
        (TEXT + '{"messages": []}', "line 6 is a request body, but the first record is a Mooncake record"),
        ('{"prompt": "Hi"}', "line 1 has the keys 'prompt'"),
        ('{"v": 2}', "line 1 has version 2"),
        ("[" * 10**5, "line 1 is not valid JSON"),
        (b"PK\x03\x04", "is a zip archive"),
        (b"\x1f\x8bnot gzip at all", "cannot be read"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_damage_is_named_with_its_line(replay, content, message):
    with pytest.raises(TraceError, match=f"trace: {message}"):
        replay(content)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(TraceError, match="nothing: cannot be read: No such file"):
        simulate(tmp_path / "nothing", 10)
