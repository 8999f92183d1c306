"""What a user sees of models with recurrent or window layers: tiny ones, the real server, and the official SDKs."""

import json
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import pytest

from radix.tiers.rate import Rate
from runtime import Engine
from runtime.client import Planner, Watcher
from runtime.embedded.flags import to_config
from runtime.execution.loading import load_runner
from tests.support.chats import MARK, WEATHER, anthropic_client, openai_client, prose, text
from tests.support.cluster import FleetServer, ThreadFleet, stats_of
from tests.support.families import GEMMA4, GPT_OSS, QWEN3_5, change_tensors, changed, qwen3_5, write_case
from tests.support.models import EOS
from tests.support.prompts import (
    GEMMA_SPECIAL,
    HARMONY_SPECIAL,
    HARMONY_TEMPLATES,
    HYBRID_TEMPLATES,
    WINDOW_TEMPLATES,
    template_source,
)
from tests.support.server import LiveServer, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated")]  # the SDK says so of /v1/completions

POOL = {"max_total_tokens": 4096, "context_length": 1920, "threads": 1}
SYSTEM = prose("rules", 150)
THINKING = {"type": "enabled", "budget_tokens": 1024}
WORDS = "one two three four five six seven eight nine ten tree fox dog"

_ROOMY = {"vocab_size": 544, "max_position_embeddings": 4096, "tie_word_embeddings": False}  # for the channels' tokens
CASES = {"qwen3_5": qwen3_5(QWEN3_5), "gemma4": changed(GEMMA4, **_ROOMY), "gpt_oss": changed(GPT_OSS, **_ROOMY)}


def only(*names):
    return pytest.mark.parametrize("model", names, indirect=True)


@cache
def tokenizer_of(folder):
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast.from_pretrained(folder)


@cache
def write_model(folder):
    """It says only whole words, and EOS. So a reply that comes back as text has the tokens that were sampled."""
    write_case(folder, CASES[folder.name])
    if folder.name != "qwen3_5":
        (folder / "special_tokens_map.json").write_text(
            json.dumps({"additional_special_tokens": GEMMA_SPECIAL + HARMONY_SPECIAL})
        )
    sayable = [EOS, *[ids[0] for word in WORDS.split() if len(ids := tokenizer_of(folder).encode(f" {word}")) == 1]]

    def silence(tensors):
        head = tensors["lm_head.weight"].clone()
        head[[token for token in range(len(head)) if token not in sayable]] = 0
        return {"lm_head.weight": head}

    return change_tensors(folder, silence)


@pytest.fixture(scope="module", params=["qwen3_5", "gemma4"])
def model(request, tmp_path_factory):
    return write_model(tmp_path_factory.getbasetemp() / "hybrids" / request.param)


@pytest.fixture(scope="module")
def new_runner(model):
    return lambda: load_runner(to_config({"model": model, **POOL}), Path(model))


@pytest.fixture(scope="module")
def runner(new_runner):
    return new_runner()


@pytest.fixture(autouse=True)
def loads_always_pay(monkeypatch):
    """This model computes in no time, so a busy machine would recompute what a tier has."""
    monkeypatch.setattr(Rate, "add", lambda *_: None)


class User:
    """Talks to one server through both SDKs."""

    def __init__(self, server, claude, gpt):
        self.server, self.claude, self.gpt = server, claude, gpt

    def complete(self, messages, **fields):
        fields = {"max_tokens": 8, "temperature": 0, "logprobs": True, "top_logprobs": 3} | fields
        return self.gpt.chat.completions.create(model="any", messages=messages, **fields)

    def message(self, messages, **fields):
        fields = {"model": "any", "max_tokens": 8, "extra_body": {"temperature": 0}} | fields
        return self.claude.messages.create(messages=messages, **fields)

    def computed(self):
        return self.server.stats().computed_tokens

    def flood(self):
        """Three times the pool in other prompts."""
        evicted = self.server.stats().evicted_tokens
        for seed in range(12):
            self.message([user(prose(f"flood {seed}", 1000))], max_tokens=1)
        assert self.server.stats().evicted_tokens - evicted > 2 * POOL["max_total_tokens"]

    def settle(self):
        wait_until(lambda: not any(tier.pending for tier in self.server.stats().tiers))


@contextmanager
def talking_to(server):
    with server, anthropic_client(server) as claude, openai_client(server) as gpt:
        yield User(server, claude, gpt)
        server.check_idle()


@pytest.fixture
def start(model, runner, tmp_path):
    def start(template=None, runner=runner, prewarm=False, **flags):
        """A prewarm races with the test's next request, and its checkpoints could stand in for missing ones."""
        flags["disable_prewarm"] = not prewarm
        if template:
            flags["chat_template"] = tmp_path / "template.jinja"
            flags["chat_template"].write_text(template_source(template))
        return talking_to(LiveServer(runner, model=model, min_cacheable_tokens=64, **flags))

    return start


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def system(content=SYSTEM):
    return {"role": "system", "content": content}


def hit(reply):
    usage = reply.usage
    return (
        usage.engine["cached_tokens"] if hasattr(usage, "input_tokens") else usage.prompt_tokens_details.cached_tokens
    )


def prompt_tokens(message):
    usage = message.usage
    return usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens


def ids_of(model, messages, template=None, **options):
    """By `transformers`, and without the opening of a reply."""
    source = template_source(template) if template else None
    return tokenizer_of(model).apply_chat_template(messages, chat_template=source, return_dict=False, **options)


def shared(model, *chats, template=None):
    columns = zip(*[ids_of(model, chat, template) for chat in chats], strict=False)
    return [len(set(column)) == 1 for column in columns].index(False)


@pytest.mark.parametrize("num_words", [1, 60])
def test_each_turn_hits_all_that_the_last_one_computed(start, num_words):
    with start() as me:
        history, computed, endings = [], 0, set()
        for turn in range(8):
            history.append(user(prose(turn, num_words)))
            reply = me.complete(history, max_tokens=12)
            assert hit(reply) == computed
            computed = reply.usage.total_tokens - 1  # the last token was sampled, but never run
            history.append(assistant(reply.choices[0].message.content))
            endings.add(reply.choices[0].finish_reason)
        assert endings == {"stop", "length"}


def test_each_streamed_turn_of_the_messages_api_does_too(start):
    with start() as me:
        history, computed = [], 0
        for turn in range(5):
            history.append(user(prose(turn, 5)))
            fields = {"model": "any", "max_tokens": 4, "system": SYSTEM, "extra_body": {"temperature": 0}}
            with me.claude.messages.stream(messages=history, **fields) as stream:
                reply = stream.get_final_message()
            assert hit(reply) == computed
            computed = prompt_tokens(reply) + reply.usage.output_tokens - 1
            history.append(assistant("".join(block.text for block in reply.content)))


@only("qwen3_5")
@pytest.mark.parametrize("template", HYBRID_TEMPLATES)
@pytest.mark.parametrize("thinks", [True, False])
def test_where_the_template_drops_thinking_a_turn_hits_to_the_end_of_the_last_user_message(
    start, model, template, thinks
):
    options = {"enable_thinking": thinks}
    with start(template) as me:
        for num_words in 1, 60:
            history, end = [], 0
            for turn in range(5):
                history.append(user(prose(f"{num_words} {turn}", num_words)))
                reply = me.complete(history, max_tokens=4, extra_body={"chat_template_kwargs": options})
                assert hit(reply) >= end
                end = len(ids_of(model, history, template, **options))
                opened = ids_of(model, history, template, add_generation_prompt=True, **options)
                assert reply.usage.prompt_tokens == len(opened)
                said = reply.choices[0].message
                history.append(said.model_dump(exclude_none=True) | {"content": said.content or "I see."})


@pytest.mark.parametrize(
    ("model", "template"),
    [("gpt_oss" if name in HARMONY_TEMPLATES else "gemma4", name) for name in WINDOW_TEMPLATES],
    indirect=["model"],
)
@pytest.mark.parametrize("thinks", [True, False])
def test_with_windows_a_turn_hits_every_token_that_the_template_keeps_of_the_last(start, model, template, thinks):
    """The grammar makes the model open its channels. The chat's first turns are shorter than a window."""
    options = {"enable_thinking": thinks}
    answer = "one two three"
    reply_ids = tokenizer_of(model).encode("<|channel|>final<|message|>" * (template in HARMONY_TEMPLATES) + answer)
    with start(template) as me:
        history, computed = [], []
        for turn, num_words in enumerate([1, 1, 60, 5]):
            history.append(user(prose(turn, num_words)))
            prompt = ids_of(model, history, template, add_generation_prompt=True, **options)
            extra = {"chat_template_kwargs": options} | ({} if thinks else {"regex": answer})
            reply = me.complete(history, max_tokens=12, extra_body=extra)
            assert reply.usage.prompt_tokens == len(prompt)
            assert hit(reply) >= [*map(int.__eq__, prompt, computed), False].index(False)
            assert thinks or reply.choices[0].message.content == answer
            computed = prompt if thinks else prompt + reply_ids
            history.append(assistant(reply.choices[0].message.content))


def test_a_prewarmed_turn_hits_all_but_its_new_message_and_has_the_bits_of_a_miss(start, model):
    fields = {"max_tokens": 40, "extra_body": {"chat_template_kwargs": {"enable_thinking": False}, "min_tokens": 40}}
    with start("forgetful", prewarm=True) as me:
        history = [user(prose("first", 20))]
        history += [assistant(me.complete(history, **fields).choices[0].message.content), user("NEW")]
        foreseen = shared(model, history, [*history[:-1], user("other")], template="forgetful")
        body = {"model": "any", "messages": history, **fields["extra_body"]}
        wait_until(lambda: me.server.http.post("/cache/probe", json=body).json()["engine"]["cached_tokens"] >= foreseen)
        warm = me.complete(history, **fields)
        me.server.run(me.server.service.flush())
        cold = me.complete(history, **fields)
        assert (hit(warm), hit(cold)) == (foreseen, 0) and warm.choices == cold.choices


@only("qwen3_5")
def test_a_prewarm_leaves_checkpoints_for_a_marker_that_is_kept_and_for_one_on_a_short_question(start):
    thought = {"type": "thinking", "thinking": prose("thought", 30), "signature": "any"}
    call = {"type": "tool_use", "id": "call_1", "name": "get_weather", "input": {"city": "Paris"}}
    result = {"type": "tool_result", "tool_use_id": "call_1", "content": prose("result", 60), "cache_control": MARK}
    history = [user("Why?"), assistant([thought, call]), user([result])]
    begun = prose("answer", 34)
    with start("forgetful", prewarm=True) as me:
        ended = []
        me.server.service.prewarmer.observers.append(lambda record, prewarm, reached: ended.append(reached))
        reply = me.message([*history, assistant(begun)], tools=[WEATHER], max_tokens=1)
        wait_until(lambda: ended)
        history += [assistant(begun + "".join(block.text for block in reply.content)), user([text("a", **MARK)])]
        following = me.message(history, tools=[WEATHER])
        leased = following.usage.cache_creation_input_tokens + following.usage.cache_read_input_tokens
        assert ended[0] - 16 < leased < hit(following) == ended[0]


@only("qwen3_5")
@pytest.mark.parametrize("template", HYBRID_TEMPLATES)
def test_a_tool_loop_hits_its_last_round_and_the_next_question_hits_the_one_before_it(start, model, template):
    def ask():
        reply = me.message(history, tools=[WEATHER], thinking=THINKING)
        return hit(reply), prompt_tokens(reply) - len(tokenizer_of(model).encode(opening))

    opening = "<|im_start|>assistant\n<think>\n"
    with start(template) as me:
        history = [user(prose("task", 40))]
        _, question_end = _, end = ask()
        for number in range(4):
            thought = {"type": "thinking", "thinking": prose(number, 10), "signature": "any"}
            call = {"type": "tool_use", "id": f"call_{number}", "name": "get_weather", "input": {"city": "Paris"}}
            result = {"type": "tool_result", "tool_use_id": call["id"], "content": prose(-number, 30)}
            history += [assistant([thought, call]), user([result])]
            end_before, (cached, end) = end, ask()
            assert cached >= end_before
        history += [assistant("It is dry."), user("Thanks.")]
        assert ask()[0] >= (end if template == "qwen3_8_v2" else question_end)


@pytest.mark.parametrize("template", [None, "forgetful"])
@pytest.mark.parametrize("document", ["", prose("document", 50), "the fox"], ids=["none", "long", "short"])
def test_the_third_unmarked_question_hits_all_that_they_share(start, model, template, document):
    chats = [[system(), user(f"{document} {word} {prose(word, 20)}")] for word in ("one", "two", "three", "four")]
    with start(template) as me:
        hits = [hit(me.complete(chat)) for chat in chats]
    assert hits[1] >= len(tokenizer_of(model).encode(SYSTEM))
    common = shared(model, *chats, template=template)
    # With windows a hit may end anywhere, and two of the questions may begin with the same token.
    assert hits[2] == hits[3] == common if model.name == "qwen3_5" else min(hits[1:]) >= common


def test_so_does_the_third_raw_prompt_and_with_windows_the_second(start, model):
    with start() as me:
        prompts = [list(range(10, 110)) + [token] * 20 for token in (3, 4, 5, 5)]
        hits = [hit(me.gpt.completions.create(model="any", prompt=prompt, max_tokens=2)) for prompt in prompts]
    assert hits == [0, 0 if model.name == "qwen3_5" else 100, 100, 119]


def ask_marked(me, question):
    reply = me.message([user(question)], system=[text(SYSTEM, **MARK), text(f"It is {question}.")])
    usage = reply.usage
    assert hit(reply) >= usage.cache_read_input_tokens
    return usage.cache_read_input_tokens, usage.cache_creation_input_tokens, reply.content


def test_the_second_marked_question_hits_even_under_full_memory_pressure(start):
    unmarked = [system(prose("other", 150)), user("Why?")]
    with start("forgetful") as me:
        read, written, _ = ask_marked(me, "one")
        assert read == 0 and written >= 144
        assert ask_marked(me, "two")[:2] == (written, 0)
        me.complete(unmarked)
        me.flood()
        assert me.server.stats().leased == written + me.server.service.info.limits.checkpoint_slots
        assert ask_marked(me, "three")[:2] == (written, 0)
        assert hit(me.complete(unmarked)) == 0


def test_a_chat_and_a_marked_prefix_come_back_from_the_host_with_the_same_bits(start):
    history = [system(prose("other", 150)), user("Why?")]
    with start("forgetful", host_cache_tokens=100_000) as me:
        _, written, content = ask_marked(me, "one")
        cold = me.complete(history)
        me.settle()
        me.flood()
        warm = me.complete(history)
        assert warm.usage.engine["loaded_tokens"]["host"] > 150 and warm.choices == cold.choices
        assert hit(warm) > cold.usage.prompt_tokens - 20
        assert ask_marked(me, "one") == (written, 0, content)


@only(*CASES)
def test_a_restart_from_the_disk_keeps_the_entry_the_chat_and_the_bits(start, new_runner, tmp_path):
    history = [system(prose("other", 150)), user("Why?")]
    with start("forgetful", cache_dir=tmp_path / "cache") as me:
        _, written, _ = ask_marked(me, "one")
        first = me.complete(history, reasoning_effort="none")
        me.settle()
    history += [assistant("So."), user("And?")]
    with start("forgetful", new_runner(), cache_dir=tmp_path / "cache") as me:
        read, again, content = ask_marked(me, "two")
        assert (read, again) == (written, 0)
        warm = me.complete(history, reasoning_effort="none")
        assert hit(warm) > first.usage.prompt_tokens - 20
    with start("forgetful") as me:
        assert ask_marked(me, "two") == (0, written, content)
        assert me.complete(history, reasoning_effort="none").choices == warm.choices


@pytest.mark.parametrize("template", [None, "forgetful", "qwen3_5_think"])
@pytest.mark.parametrize("is_grown", [True, False], ids=["turn by turn", "all at once"])
def test_a_retry_an_edit_and_eight_choices_do_not_recompute_the_history(start, model, template, is_grown):
    history = [system(), user(prose(1, 40)), assistant(prose(2, 40)), user(prose(3, 40)), assistant(prose(4, 40))]
    with start(template) as me:
        for length in (2, 4) if is_grown else ():
            me.complete(history[:length])
        asked = [*history, user(prose("question", 40))]
        me.complete(asked)
        assert hit(me.complete(asked)) >= len(ids_of(model, asked, template))

        edited = [*history, user(prose("edited", 40))]
        assert hit(me.complete(edited)) >= shared(model, asked, edited, template=template) - 1

        before = me.computed()
        reply = me.complete([*history, user(prose("again", 40))], n=8, temperature=1, seed=1)
        assert hit(reply) >= shared(model, asked, edited, template=template) - 1
        assert me.computed() - before <= reply.usage.total_tokens - hit(reply) + 7 * 8


@pytest.mark.parametrize("template", [None, "forgetful"])
def test_eight_choices_compute_a_cold_prompt_once(start, template):
    with start(template) as me:
        reply = me.complete([system(), user("Why?")], n=8, temperature=1, seed=1)
        assert reply.usage.prompt_tokens > 150 and me.computed() <= reply.usage.total_tokens + 7 * 8


@pytest.mark.parametrize(
    ("model", "template"),
    [("qwen3_5", None), ("qwen3_5", "forgetful"), ("gemma4", None), ("gemma4", "thought"), ("gpt_oss", "channels")],
    indirect=["model"],
)
def test_every_hit_gives_the_bits_of_a_cold_server(start, template):
    history, asked = [system()], []
    with start(template) as me:

        def ask(messages, **fields):
            reply = me.complete(messages, reasoning_effort="none", **fields)
            asked.append((list(messages), fields, reply))
            return reply.choices[0].message.content

        for turn in range(3):
            history.append(user(prose(turn, 30)))
            ask(history)
            ask([*history[:-1], user(prose(turn, 20) + " Why?")], n=3, temperature=0.2, seed=turn)
            history.append(assistant(ask(history)))
    assert all(hit(reply) for *_, reply in asked[1:]) and sum(
        len(each.choices[0].logprobs.content) for *_, each in asked
    )
    with start(template, disable_radix_cache=True) as me:
        for messages, fields, warm in asked:
            cold = me.complete(messages, reasoning_effort="none", **fields)
            assert hit(cold) == 0 and cold.choices == warm.choices


def test_the_planners_markers_are_read_on_every_turn_and_a_probe_foretells_it(start):
    planner, watcher, history, kept = Planner(), Watcher(), [], 0
    with start("forgetful") as me:
        for turn in range(5):
            history.append(user(prose(turn, 30)))
            request = planner.plan(model="any", max_tokens=4, system=SYSTEM, messages=history)
            foretold = me.server.http.post("/cache/probe", json=request).json()
            reply = me.claude.messages.create(**request)
            assert hit(reply) == foretold["engine"]["cached_tokens"] >= reply.usage.cache_read_input_tokens == kept
            assert watcher.observe(request, reply) is None and (reply.usage.engine["miss"] is None) == (turn > 0)
            kept += reply.usage.cache_creation_input_tokens
            history.append(assistant("I see."))


def test_auto_cache_keeps_a_checkpoint_through_a_flood(start):
    history = [user(SYSTEM)]
    with start("forgetful", auto_cache="5m") as me:
        written = me.message(history).usage.cache_creation_input_tokens
        flood = [[3 + number] + [7] * 1023 for number in range(6)]
        me.gpt.completions.create(model="any", prompt=flood, max_tokens=1)
        assert me.server.stats().evicted_tokens
        reply = me.message([*history, assistant("I see."), user("Why?")])
        assert hit(reply) >= reply.usage.cache_read_input_tokens == written > 0


def test_two_replicas_send_each_chat_to_its_checkpoint_also_after_a_restart(model, new_runner, tmp_path):
    class HybridFleet(ThreadFleet):
        def new_runner(self):
            return new_runner()

    (tmp_path / "template.jinja").write_text(template_source("forgetful"))
    flags = {"model": model, "chat_template": tmp_path / "template.jinja", "cache_dir": tmp_path / "cache"}
    chats = [[system(prose(f"chat {seed}", 140))] for seed in range(4)]
    ends = [0] * len(chats)
    for num_turns in 1, 2:
        with talking_to(FleetServer(HybridFleet, dp_size=2, disable_prewarm=True, **flags)) as me:
            for _ in range(num_turns):
                chats.reverse()  # so that no order of arrival finds the right replica by chance
                ends.reverse()
                for index, chat in enumerate(chats):
                    chat.append(user(prose(len(chat), 10)))
                    # The reply is dropped later, and ends in another of the router's segments than the prompt does.
                    assert hit(me.complete(chat, max_tokens=64, extra_body={"ignore_eos": True})) >= ends[index]
                    ends[index] = len(ids_of(model, chat, "forgetful"))
                    chat.append(assistant("I see."))
            me.settle()
            stats = stats_of(me.server.http)
            counts = [each["checkpoints"]["count"] for each in stats["replicas"].values()]
            assert min(counts) > 0 and sum(counts) == stats["checkpoints"]["count"]


def test_an_engine_needs_no_flag_and_logs_and_draws_its_checkpoints(model, tmp_path):
    with Engine(model, request_log=tmp_path / "log", **POOL) as engine:
        history = [user(prose(1, 40))]
        first = engine.messages(max_tokens=1, system=SYSTEM, messages=history)["usage"]
        history += [assistant("So."), user("And?")]
        second = engine.messages(max_tokens=1, system=SYSTEM, messages=history)["usage"]
        assert second["engine"]["cached_tokens"] == first["input_tokens"]
        checkpoints, view = engine.stats()["checkpoints"], engine.tree()
        assert checkpoints == {"count": repr(view).count("◆"), "slots": view.num_checkpoint_slots}
        assert checkpoints["count"] >= 3
        assert view.num_tokens == second["input_tokens"]
    lines = [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()]
    assert [line["checkpoints"][-1] for line in lines] == [line["prompt_tokens"] - 1 for line in lines]
