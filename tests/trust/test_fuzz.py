"""Whatever a parser is given, it answers or raises its own error. HYPOTHESIS_PROFILE=deep searches much longer."""

import copy
import gzip
import json
import shutil
import sqlite3
import time
import zlib
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from radix.tokens import WIDTH
from runtime import ConfigError, TraceError, explain, simulate
from runtime.config import Config
from runtime.http.tenants import Tenants
from runtime.protocols.responses import database
from runtime.storage import chunkfile
from runtime.storage.fingerprint import Origin
from runtime.storage.folder import SUBFOLDER, Folder
from runtime.storage.journal import Journal
from tests.support.chats import MARK, WEATHER, WEATHER_FUNCTION
from tests.support.models import make_config
from tests.support.mutations import EXTREMES, damaged, mutated

pytestmark = pytest.mark.slow

TESTS = Path(__file__).parents[1]
STORED = TESTS / "storage" / "format1" / SUBFOLDER
LOG = [json.loads(line) for line in (TESTS / "analysis" / "log_v1.jsonl").read_text().splitlines()]
REPLIES = [json.loads(line) for line in (TESTS / "analysis" / "log_v1_replies.jsonl").read_text().splitlines()]
MOONCAKE = [{"timestamp": i, "input_length": 600, "output_length": 2, "hash_ids": [1, 2 + i]} for i in range(2)]
BODY = {"max_tokens": 2, "tools": [WEATHER], "messages": [{"role": "user", "content": "a"}], "cache_control": MARK}
BODIES = [{"timestamp": 1, "body": BODY}, {"timestamp": 2, "body": copy.deepcopy(BODY) | {"system": "b"}}]
ITEMS = [
    {"role": "user", "content": [{"type": "input_text", "text": "a"}]},
    {"type": "custom_tool_call", "call_id": "c", "name": "f", "input": "a"},
    {"type": "custom_tool_call_output", "call_id": "c", "output": "a"},
]
RESPONSES = [{"input": ITEMS[:length], "tools": [{"type": "custom", "name": "f"}]} for length in (1, 3)]
TRACES = {"log": LOG, "mooncake": MOONCAKE, "bodies": BODIES, "responses": RESPONSES, "tokens": [[1, 2, 3], [1, 2, 4]]}
TRACES["log with replies"] = REPLIES
TENANTS = b'[[tenant]]\nname = "acme"\nkeys = ["sesame"]\nlease_quota_tokens = 9\nshare_global = true\n'


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    """Also a model with the tokenizer of bytes."""
    make_config(folder := tmp_path_factory.mktemp("fuzz"))
    return folder


def analyse(path, model):
    for report in (
        lambda: simulate(path, 2048, ["lru", "belady"], bills=True, model=model),
        lambda: simulate(path, 2048, timed=True, model=model),
        lambda: explain(path, model=model),
    ):
        with suppress(TraceError):
            assert repr(report()).encode()


@pytest.mark.parametrize("kind", TRACES)
def test_traces_and_logs_with_wrong_values(scratch, kind):
    path, model = scratch / "trace", str(scratch) if kind in ("bodies", "responses") else None
    assert simulate(TRACES[kind], 2048, model=model).ceiling > 0

    @given(mutated(TRACES[kind], EXTREMES))
    def check(records):
        path.write_text("\n".join(map(json.dumps, records)))
        analyse(path, model)

    check()


LINES = "\n".join(map(json.dumps, LOG)).encode()
FILES = [LINES, gzip.compress(LINES, mtime=0), json.dumps(MOONCAKE, indent=1).encode(), LINES.decode().encode("utf-16")]


@given(st.sampled_from(FILES).flatmap(damaged))
def test_trace_files_with_wrong_bytes(scratch, content):
    (scratch / "trace").write_bytes(content)
    analyse(scratch / "trace", None)


@given(damaged(TENANTS))
def test_tenants_files_with_wrong_bytes(scratch, content):
    (scratch / "tenants").write_bytes(content)
    try:
        assert not Tenants(Config(tenants=str(scratch / "tenants"))).keyless
    except ConfigError as error:
        assert "\n" not in str(error) and str(error).encode()


CHAT = {
    "messages": [{"role": "user", "content": [{"type": "text", "text": "a"}]}, {"role": "assistant", "content": "b"}],
    "tools": [WEATHER_FUNCTION],
    "chat_template_kwargs": {"enable_thinking": False},
    "add_generation_prompt": False,
    "continue_final_message": False,
}


@pytest.mark.parametrize(
    ("route", "valid"),
    [
        ("/tokenize", {"prompt": ["a", "b"], "add_special_tokens": True, "return_token_strs": True}),
        ("/tokenize", {"content": "a", "add_special": True, "parse_special": False, "with_pieces": True}),
        ("/tokenize", CHAT),
        ("/detokenize", {"tokens": [[1, 200], [3]], "skip_special_tokens": True}),
        ("/apply-template", CHAT),
    ],
)
def test_the_tokenizers_routes_with_wrong_values_and_bytes(server, route, valid):
    assert server.http.post(route, json=valid).status_code == 200

    @given(mutated(valid, EXTREMES).map(json.dumps) | damaged(json.dumps(valid).encode()))
    def check(body):
        response = server.http.post(route, content=body)
        assert response.status_code in (200, 400) and response.json(), response.text

    check()


CHUNK = max(STORED.glob("*.safetensors")).read_bytes()
HEADER_END = 8 + int.from_bytes(CHUNK[:8], "little")
HEADER = json.loads(CHUNK[8:HEADER_END])


def read_chunk(path):
    with path.open("rb") as file:
        head, checksum = chunkfile.read_head(file)
        kv = np.empty((len(head.key) // WIDTH - head.start, HEADER["kv"]["shape"][1]), np.uint8)
        chunkfile.read_kv(file, kv, checksum)
    return head, kv.tobytes()


def with_header(header):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + CHUNK[HEADER_END:]


@given(damaged(CHUNK) | mutated(HEADER, EXTREMES).map(with_header))
def test_a_chunk_file_reads_as_it_was_written_or_not_at_all(scratch, content):
    expected = read_chunk(max(STORED.glob("*.safetensors")))
    (scratch / "chunk").write_bytes(content)
    with suppress(chunkfile.DamagedError):
        assert read_chunk(scratch / "chunk") == expected


HEADS = [read_chunk(path)[0] for path in sorted(STORED.glob("*.safetensors"))]
ORIGIN = Origin(HEADS[0].fingerprint, frozenset({HEADS[0].fingerprint}), arithmetic="", needs_same_bits=False)
JOURNAL = (STORED / "leases").read_bytes()


def read_journal(path, content):
    shutil.rmtree(path, ignore_errors=True)
    with closing(Folder(str(path))) as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(time, "time", lambda: 0.0)
        (folder.path / "leases").write_bytes(content)
        journal = Journal(folder, ORIGIN, dict(enumerate(HEADS)).get)
        journal.catch_up()
        return {lease[:3] for lease in journal.leases()}


@pytest.fixture(scope="module", params=["format 1", "format 2"])
def journal(request, scratch):
    """Its content, and its leases."""
    leases = read_journal(scratch / "cache", JOURNAL)
    assert leases
    rewritten = (scratch / "cache" / SUBFOLDER / "leases").read_bytes().rstrip(b" ")
    return JOURNAL if request.param == "format 1" else rewritten, leases


@given(st.data())
def test_a_damaged_journal_invents_no_lease(scratch, journal, data):
    content, leases = journal
    assert read_journal(scratch / "cache", data.draw(damaged(content))) <= leases


@given(st.data())
def test_nonsense_with_a_right_checksum_costs_only_its_line(scratch, journal, data):
    content, leases = journal
    text = data.draw(st.sampled_from([line[9:] for line in content.splitlines()]).flatmap(damaged))
    line = b"%08x %s\n" % (zlib.crc32(text), text)
    lost = leases - read_journal(scratch / "cache", line + content)
    assert len(lost) <= 1  # it may by chance be a later line of one lease, with a deadline that has passed


@pytest.fixture(scope="module")
def stored_responses(scratch):
    """The database, its file, and a strategy for that file's content."""
    db = database.Database(str(scratch), ttl_s=1e6)
    items = [database.StoredItem("i", b"one" * 1000), database.StoredItem(None, b"two")]
    db.transact(lambda tables: tables.add("a", "r", b"reply", items, 1, 10**6), True)
    (path,) = (scratch / database.SUBFOLDER).iterdir()
    return db, path, damaged(path.read_bytes())


@given(st.data())
def test_a_stored_response_reads_as_it_was_written_or_not_at_all(stored_responses, data):
    db, path, contents = stored_responses
    path.write_bytes(data.draw(contents))
    with suppress(sqlite3.OperationalError):  # such as a header that says read-only
        rows = db.transact(lambda tables: tables.conversation("a", "r", with_output=True), False)
        assert rows is None or [text for _, text in rows] == [b"one" * 1000, b"two"]
        assert db.transact(lambda tables: tables.response("a", "r"), False) in (None, b"reply")
        assert db.transact(lambda tables: tables.add("a", "s", b"", [], 0, 2000), True)
