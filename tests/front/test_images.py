"""Images between the routes and the core: what is sent and kept, what a loss names, and what views and logs show."""

import gc
import io
import sys

import pytest
from PIL import Image as PilImage

from radix.tokens import unpack
from runtime import explain, simulate, wire
from runtime.core import startup
from runtime.diagnosis.advice import ADVICE
from runtime.front.job import Job
from runtime.prompt.conversation import Image, ToolCall, ToolResult
from runtime.scheduling.request import SamplingParams
from tests.support.chats import MARK, WEATHER, call_text, prose, text
from tests.support.encoding import ZeroEncoder
from tests.support.pictures import png, saved, to_base64
from tests.support.prompts import FORGETFUL, assistant, chat, user
from tests.support.server import LiveServer, ScriptedRunner, wait_until
from tests.support.vision import write_vision_case

pytestmark = pytest.mark.slow

RULES = prose("rules", 60)
SHOTS = [png(seed=seed) for seed in range(8)]


@pytest.fixture(scope="module")
def serve(tmp_path_factory):
    folder = write_vision_case(tmp_path_factory.mktemp("qwen"), "qwen3_5")

    def start(**flags):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(startup, "Encoder", ZeroEncoder)
            return LiveServer(ScriptedRunner(), model=folder, min_cacheable_tokens=32, **flags)

    return start


@pytest.fixture(scope="module")
def _seeing(serve):
    with serve(disable_prewarm=True) as server:
        yield server


@pytest.fixture
def seeing(_seeing):
    _seeing.run(_seeing.service.flush())
    _seeing.say(prose("answer", 20))
    return _seeing


def image(data):
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": to_base64(data)}}


def ask(server, messages, **fields):
    """The reply as a message, and `usage.engine`."""
    body = {"model": "m", "max_tokens": 200, "system": RULES, "messages": messages, "cache_control": MARK} | fields
    reply = server.http.post("/v1/messages", json=body).raise_for_status().json()
    wait_until(lambda: not server.service._jobs)
    return {"role": "assistant", "content": reply["content"]}, reply["usage"]["engine"]


def agent_history(server, shots):
    """Messages 0, 2 and 4 have a picture each: the first in its own block, the others in a tool's result."""
    messages = [{"role": "user", "content": [text(prose("task", 20)), image(shots[0]), text("Go to 10:30.")]}]
    for number, shot in enumerate(shots[1:]):
        server.say(call_text("get_weather", {"city": f"City {number}", "metric": True}))
        reply, engine = ask(server, messages, tools=[WEATHER])
        assert engine["loss"] is None
        content = [text(prose(f"page {number}", 10)), image(shot)]
        result = {"type": "tool_result", "tool_use_id": reply["content"][0]["id"], "content": content}
        messages += [reply, {"role": "user", "content": [result]}]
    return messages


def reopened(data):
    return PilImage.open(io.BytesIO(data))


CHANGES = {
    "another": (lambda data: [image(SHOTS[7])], "image"),
    "encoded anew": (lambda data: [image(saved(reopened(data), "JPEG"))], "image"),
    "resized": (lambda data: [image(saved(reopened(data).resize((32, 24))))], "image"),
    "replaced by text": (lambda data: [text("[screenshot 1 removed]")], "image_removed"),
    "removed": (lambda data: [], "image_removed"),
}


@pytest.mark.parametrize("shots", [SHOTS[:4], SHOTS[:1] * 4], ids=["different", "all alike"])
@pytest.mark.parametrize("block", ["messages.0.content.1", "messages.2.content.0.content.1"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_loss_and_a_miss_name_the_image_that_changed(seeing, change, block, shots):
    messages = agent_history(seeing, shots)
    number = int(block.split(".")[1])
    content = messages[number]["content"][0]["content"] if number else messages[0]["content"]
    replacement, cause = CHANGES[change]
    content[1:2] = replacement(shots[number // 2])
    _, engine = ask(seeing, messages, tools=[WEATHER])
    loss, miss = engine["loss"], engine["miss"]
    assert (loss["reason"], loss["block"], loss["advice"]) == ("messages_changed", block, ADVICE[cause])
    assert loss["token_offset"] == engine["cached_tokens"] and loss["tokens_lost"] > 50
    assert (miss["reason"], miss["block"]) == ("messages_changed", block) and "the image" in miss["detail"]


@pytest.mark.parametrize(
    ("where", "block"),
    [(slice(0, 0), "content.0"), (slice(1, 1), "content.1"), (slice(2, 3), "content.2")],
    ids=["ahead", "just ahead", "behind"],
)
def test_an_edit_beside_an_image_is_not_blamed_on_it(seeing, where, block):
    messages = agent_history(seeing, SHOTS[:4])
    messages[0]["content"][where] = [text("Stay here.")]
    _, engine = ask(seeing, messages, tools=[WEATHER])
    assert engine["loss"]["block"] == f"messages.0.{block}" and "image" not in engine["loss"]["advice"]
    assert "image" not in engine["miss"]["detail"]


def test_an_image_that_changes_places_with_a_text_is_an_edit_and_not_the_templates_doing(seeing):
    messages = agent_history(seeing, SHOTS[:4])
    task, picture, order = messages[0]["content"]
    messages[0]["content"] = [task, order, picture]
    _, engine = ask(seeing, messages, tools=[WEATHER])
    assert (engine["loss"]["reason"], engine["loss"]["block"]) == ("messages_changed", "messages.0.content.1")


def test_messages_that_go_with_their_images_are_trimmed(seeing):
    messages = agent_history(seeing, SHOTS[:5])
    _, engine = ask(seeing, [messages[0], *messages[3:]], tools=[WEATHER])
    assert engine["loss"]["advice"] == ADVICE["trimmed"]


def test_the_same_first_question_about_another_picture_is_a_new_conversation(seeing):
    for shot in SHOTS[:2]:
        _, engine = ask(seeing, [{"role": "user", "content": [image(shot), text("What is it?")]}])
        assert engine["loss"] is None and engine["miss"]["reason"] == "first_write"


def job_of(prompt, **fields):
    return Job(id="job", tenant="default", prompt=prompt, params=SamplingParams(max_new_tokens=100), **fields)


async def run_to_end(service, job):
    with await service.submit(job) as generation:
        while await generation.next():
            pass


def test_each_file_goes_to_the_core_with_its_own_image_and_only_to_run(seeing, monkeypatch):
    service, sent = seeing.service, []
    call = service._link.call
    monkeypatch.setattr(service._link, "call", lambda command, *rest: sent.append(command) or call(command, *rest))
    calls = assistant(ToolCall("1", "look", {}), ToolCall("2", "look", {}))
    results = user(ToolResult("2", (Image(SHOTS[2], "second"),)), ToolResult("1", (Image(SHOTS[1], "first"),)))
    job = job_of(chat(user("Go"), calls, results))
    seeing.run(service.probe(job))
    seeing.run(run_to_end(service, job))
    probe, submit = (command.request for command in sent if isinstance(command, wire.Probe | wire.Submit))
    assert [(each.name, each.data) for each in submit.images] == [("first", SHOTS[1]), ("second", SHOTS[2])]
    assert [(each.start, each.data) for each in probe.images] == [(each.start, b"") for each in submit.images]
    assert seeing.run(service.rehearse(job)) == submit.prompt  # so a batch is sorted by its images too
    assert len(unpack(submit.prompt)) == seeing.run(service.count_tokens(job))


def test_a_file_is_read_once_and_not_kept_even_for_a_prewarm(serve, tmp_path, monkeypatch):
    (tmp_path / "forgetful.jinja").write_text(FORGETFUL)
    data = png(seed=100)
    unheld = sys.getrefcount(data)
    with serve(chat_template=tmp_path / "forgetful.jinja") as server:
        service, records, prewarms, names = server.service, [], [], []
        service.observers.append(records.append)
        service.prewarmer.observers.append(lambda record, prewarm, reached: prewarms.append(prewarm))
        measure = service.sight.measure
        monkeypatch.setattr(service.sight, "measure", lambda data, name: names.append(name) or measure(data, name))
        server.say(f"{prose('thought', 10)}\n</think>\n\n{prose('answer', 20)}")
        server.run(run_to_end(service, job_of(chat(user(Image(data, "chat"), "What is it?")))))
        wait_until(lambda: prewarms)
        server.run(run_to_end(service, job_of(service.sight.placeholder, images=(Image(data, "raw"),))))
        server.check_idle()
        gc.collect()
        assert names == ["chat", "raw"] and len(records) == 2 and sys.getrefcount(data) == unheld
        assert prewarms[0].images == records[0].prompt.images


def test_views_show_an_image_by_that_word_and_not_by_its_keys(seeing):
    ask(seeing, [{"role": "user", "content": [text("Look"), image(SHOTS[0])]}], system="")
    view = seeing.run(seeing.service.tree())
    assert "Look[image]" in view.nodes[0].text
    assert min(token for node in view.nodes for token in node.tokens) == -2
    assert "Look[image]" in seeing.http.get("/cache/dashboard").text


def test_a_log_of_images_is_simulated_and_explained(serve, tmp_path):
    with serve(request_log=tmp_path / "log", disable_prewarm=True) as server:
        records = []
        server.service.observers.append(records.append)
        messages = agent_history(server, SHOTS[:4])
        messages[2]["content"][0]["content"][1] = image(SHOTS[7])
        _, engine = ask(server, messages, tools=[WEATHER])
    hits = sum(record.admission.cached_tokens for record in records)
    hit_rate = hits / sum(len(unpack(record.prompt.tokens)) for record in records)
    assert simulate(tmp_path / "log", "1M").rows[0].hit_rate == pytest.approx(hit_rate)
    (loss,) = explain(tmp_path / "log").losses
    assert {name: getattr(loss, name) for name in engine["loss"]} == engine["loss"]
