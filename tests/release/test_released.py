"""Today's code opens what each release stored, hits it, and gives that release's answers. See record.py."""

import json
import shutil
import warnings
from pathlib import Path

import pytest

from tests.release import record

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/recorded.json"))
MARKS = {"default": pytest.mark.real_model, "stored": ()}
SETUPS = [pytest.param(setup, marks=MARKS.get(setup, pytest.mark.slow)) for setup in record.SETUPS]

TOLERANCE = 0.02  # other instructions round a little differently, and float16 KV enlarges that


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request):
    return request.param


@pytest.fixture
def recorded(release):
    return json.loads((release / "recorded.json").read_text())


def assert_same_answers(replies, recorded, setup):
    answers = record.answers(replies)
    expected = recorded["answers"][setup]
    if recorded["machine"] == record.machine():
        assert answers == expected
        return
    warnings.warn(f"recorded on {recorded['machine']}, so bits are compared only within {TOLERANCE}", stacklevel=1)
    # A random draw may fall on the other side of a border here, so only the greedy request is compared.
    assert answers[0]["tokens"] == expected[0]["tokens"]
    logprobs = [float.fromhex(text) for text in answers[0]["logprobs"]]
    assert logprobs == pytest.approx([float.fromhex(text) for text in expected[0]["logprobs"]], abs=TOLERANCE)


@pytest.mark.slow
@pytest.mark.parametrize("setup", SETUPS)
def test_seeded_requests_get_the_released_answers(release, recorded, setup):
    with record.start(release, setup) as engine:
        assert_same_answers(record.generate(engine), recorded, setup)


def test_the_released_cache_folder_is_hit_and_its_leases_are_kept(release, recorded, tmp_path):
    cache = shutil.copytree(release / "cache", tmp_path / "cache")
    stores = {"cache_dir": str(cache), "tenants": str(release / "tenants.toml")}
    _, acme_warm, _ = recorded["chats"]
    leased_tokens = acme_warm["usage"]["cache_read_input_tokens"]
    prompt_tokens = leased_tokens + acme_warm["usage"]["input_tokens"]

    with record.start(release, "stored", **stores, **record.CENTURY) as engine:
        acme = record.chat(engine, "acme")
        other = record.chat(engine, "other")
        stranger = record.chat(engine, "stranger")
        replies = record.generate(engine)

    assert acme["usage"]["engine"]["loaded_tokens"] == {"disk": prompt_tokens - 1}
    for reply in (acme, other):
        assert reply["content"] == acme_warm["content"]
        assert reply["usage"]["cache_read_input_tokens"] == leased_tokens
    assert stranger["usage"]["cache_read_input_tokens"] == 96  # the shared prefix, and nobody's private part
    for reply, (prompt, _) in zip(replies, record.REQUESTS, strict=True):
        assert reply["meta_info"]["cached_tokens"] == len(prompt) - 1
    assert_same_answers(replies, recorded, "stored")


def test_the_released_request_log_gives_the_released_analysis(release, recorded):
    assert record.analysis(release / "requests.jsonl") == recorded["analysis"]
