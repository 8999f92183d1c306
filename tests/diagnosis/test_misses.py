"""Miss reasons, for bills from the real contract. Here each character is a token."""

import pickle
import random
from itertools import count

import pytest
from msgspec.structs import replace

from radix import Breakpoint, PromptCache, RadixCache, pack
from radix.hashing import namespace
from runtime.diagnosis.answers import Comparison
from runtime.diagnosis.misses import finder as misses
from runtime.diagnosis.misses.finder import MissFinder
from runtime.diagnosis.misses.profile import profile_of
from runtime.diagnosis.subject import Subject
from runtime.prompt.conversation import Conversation, Message, Prompt, Span, Text, Tool

MIN_TOKENS = 64


def prose(seed, length):
    return "".join(random.Random(seed).choices("abcdefghijklmnopqrstuvwxyz ", k=length))


TOOLS = (prose("read", 100), prose("edit", 100))
RULES, TAIL = prose("rules", 600), "It is 10:01, " + prose("tail", 37)
HISTORY = tuple(prose(index, 100) for index in range(7))


def build(tools=TOOLS, system=(RULES, TAIL), messages=HISTORY[:3], marked=("system.0", "last"), **marker):
    """By default the tools end at 200, the rules at 800, the tail at 850, and the messages at 1150."""
    blocks = [("tools", f"tools.{index}", text) for index, text in enumerate(tools)]
    blocks += [("system", f"system.{index}", text) for index, text in enumerate(system)]
    blocks += [("messages", f"messages.{index}.content.0", text) for index, text in enumerate(messages)]
    text, spans = "", []
    for section, path, part in blocks:
        text += part
        spans.append(Span(section, path, len(text)))
    ends = {span.path: span.end for span in spans} | {"last": len(text)}
    points = [Breakpoint(ends[path], **({} if index else marker)) for index, path in enumerate(marked)]
    chat = Conversation(
        tools=tuple(Tool("tool", text, {}) for text in tools),
        messages=tuple(Message(("user", "assistant")[i % 2], (Text(text),)) for i, text in enumerate(messages)),
    )
    return chat, Prompt(pack([*map(ord, text), 0, 0, 0]), tuple(spans), tuple(points))


class Server:
    def __init__(self, ttl_scale=1.0, checkpoint_slots=0, window=0, **options):
        cache = RadixCache(100_000, checkpoint_slots=checkpoint_slots, window=window)
        self.contract = PromptCache(cache, min_cacheable_tokens=MIN_TOKENS, ttl_scale=ttl_scale, **options)
        self.finder = MissFinder(ttl_scale)
        self.ids = count()

    def __call__(self, request=None, *, now=0, tenant="acme", betas=(), salt="", **parts):
        chat, prompt = request or build(**parts)
        if self.contract.cache.checkpoint_slots:
            prompt = replace(prompt, checkpoints=())
        subject = Subject(
            id=f"msg_{next(self.ids)}",
            tenant=tenant,
            chat=chat,
            prompt=prompt,
            markers=prompt.effective_breakpoints(MIN_TOKENS),
            betas=frozenset(betas),
            salt=salt,
        )
        space = namespace(salt, *sorted(betas))
        usage = self.contract.bill(prompt.tokens, prompt.breakpoints, tenant=tenant, namespace=space, now=now)
        self.last = profile_of(subject, MIN_TOKENS)
        miss = self.finder.explain(self.last, usage, now)
        assert miss == self.finder.explain(self.last, usage, now)
        self.finder.remember(self.last, usage, now)
        return miss

    def compare(self, previous_id="msg_0"):
        return self.finder.compare(self.last, previous_id)


@pytest.fixture
def send():
    return Server()


def place(miss):
    return miss.reason, miss.block, miss.token_offset, miss.tokens_lost


def test_unmarked_short_and_new_prompts(send):
    assert send(marked=()).reason == "no_marker"
    assert send(tools=(), system=("x" * 63,), marked=("system.0",)).reason == "too_short"
    assert send().reason == "first_write"


def test_repeating_extending_or_rewinding_is_no_miss(send):
    send()
    assert [send(messages=HISTORY[:length]) for length in (3, 5, 7, 5)] == [None] * 4


def test_a_new_conversation_behind_the_same_system_prompt_is_no_miss(send):
    send()
    assert send(messages=[prose("another", 300)]) is None


def test_an_unrelated_conversation_is_a_first_write(send):
    opening = "<|im_start|>system\nYou are"
    send(tools=(), system=[opening + prose("poet", 700)], messages=["hi"])
    assert send(tools=(), system=[opening + prose("cook", 700)], messages=["hi"]).reason == "first_write"


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"tools": ("!" + TOOLS[0][1:], TOOLS[1])}, ("tools_changed", "tools.0", 0, 1136)),
        ({"tools": TOOLS[::-1]}, ("tools_changed", "tools.0", 0, 1136)),
        ({"tools": TOOLS[:1]}, ("tools_changed", "tools.1", 100, 1040)),
        ({"tools": (*TOOLS, "more")}, ("tools_changed", "tools.2", 200, 1136)),
        ({"system": (RULES[:300] + "!" + RULES[301:], TAIL)}, ("system_changed", "system.0", 496, 1136)),
        ({"system": (RULES, TAIL.replace("10:01", "10:02"))}, ("system_changed", "system.1", 800, 336)),
        ({"system": (RULES, TAIL[:-1] + "!")}, ("system_changed", "system.1", 848, 336)),
        ({"system": (RULES,)}, ("system_changed", "system.1", 800, 288)),
        ({"messages": ("!" + HISTORY[0][1:], *HISTORY[1:5])}, ("messages_changed", "messages.0.content.0", 850, 336)),
        ({"messages": (*HISTORY[:2], *HISTORY[4:7])}, ("messages_changed", "messages.2.content.0", 1050, 336)),
    ],
)
def test_a_change_is_traced_to_its_block(send, change, expected):
    send()
    send(tools=(), system=[prose("unrelated", 900)])
    assert place(send(**change)) == expected
    assert send.compare() == Comparison(expected[0], expected[3])
    assert send(**change) is None


@pytest.mark.parametrize("seed", range(4))
def test_an_edit_among_tiny_blocks_is_placed_exactly(seed):
    rng = random.Random(seed)
    for _ in range(25):
        send, before = Server(), [prose(rng.random(), rng.randint(1, 20)) for _ in range(12)] + [HISTORY[0]]
        index = rng.randrange(12)
        cut = rng.randrange(len(before[index]))
        after = [*before[:index], before[index][:cut] + "!" * rng.randint(1, 20), *before[index + 1 :]]
        send(messages=before)
        miss = send(messages=after)
        assert miss.block == f"messages.{index}.content.0"
        assert 0 <= 850 + len("".join(before[:index])) + cut - miss.token_offset < 16


def test_a_clock_in_the_first_line_is_found_whatever_the_question(send):
    send(tools=(), system=["9:59 " + RULES], messages=["Why?"])
    miss = send(tools=(), system=["10:00 " + RULES], messages=["How so?"])
    assert place(miss) == ("system_changed", "system.0", 0, 608)


def test_a_new_conversation_with_only_its_end_marked_is_a_first_write_with_a_hint(send):
    send(messages=HISTORY[:1], marked=["last"])
    miss = send(messages=HISTORY[1:2], marked=["last"])
    assert place(miss) == ("first_write", None, None, None) and "a marker on the 850 tokens" in miss.detail


def test_an_edited_document_in_the_first_message_is_a_change(send):
    document = prose("document", 1000)
    send(messages=[document])
    assert send(messages=["Draft. " + document]).reason == "messages_changed"


def test_the_turn_after_an_edit_is_no_miss(send):
    send(messages=HISTORY)
    edited = (*HISTORY[:2], HISTORY[2][:-1] + "!")  # in the block that its own breakpoint is floored away from
    send(messages=edited)
    assert send(messages=(*edited, "yes", prose("next", 100))) is None


def test_a_tool_is_blamed_even_where_the_template_puts_it_after_the_system_text(send):
    def native(tool):
        chat, _ = build(tools=[tool])
        return chat, build(tools=(), system=[RULES + tool])[1]

    send(native(TOOLS[0]))
    assert place(send(native(TOOLS[1])))[:3] == ("tools_changed", "tools.0", 592)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"now": 3}, "expired"),
        ({"betas": ["fast"]}, "betas_changed"),
        ({"betas": ["fast"], "now": 3}, "expired"),
        ({"scope": "global"}, "scope_changed"),
    ],
)
def test_the_same_tokens_can_miss_too(change, reason):
    send = Server(ttl_scale=0.01)
    send()
    assert place(send(messages=HISTORY, **change)) == (reason, None, None, 1136)


def test_only_the_expired_part_is_lost(send):
    send(ttl="1h")
    assert place(send(ttl="1h", now=301)) == ("expired", None, None, 336)


def test_an_edit_of_the_global_part_is_not_called_a_change_of_scope(send):
    def shared(rules):
        chat, prompt = build(system=[rules])
        points = tuple(Breakpoint(end, scope="global") for end in (200, 200 + len(rules)))
        return chat, Prompt(prompt.tokens, prompt.spans, points)

    send(shared(RULES))
    assert send(shared("Also, " * 10 + RULES)).reason == "system_changed"


def test_the_contracts_own_reasons_are_passed_on(send):
    send()
    assert send(ttl="1h").reason == "ttl_changed"
    assert send(messages=HISTORY, marked=["last"], lookback_from=1400).reason == "beyond_lookback"
    for limit, word in ({"budget_tokens": 1000}, "budget"), ({"quotas": {"acme": 1000}}, "quota"):
        miss = Server(**limit)()
        assert place(miss) == ("lease_refused", None, 800, 336) and word in miss.detail


def test_a_refused_write_is_not_remembered_as_an_entry():
    send = Server(budget_tokens=1200)
    send(tenant="other")
    assert send().reason == "lease_refused"
    assert send(now=301).reason == "first_write"


def test_with_checkpoints_a_marker_at_the_very_end_is_where_the_contract_has_it():
    send = Server(checkpoint_slots=50)
    whole = Conversation(messages=()), Prompt(pack(range(128)), breakpoints=(Breakpoint(128),))
    assert [send(whole).reason, send(whole), send(whole, now=301).tokens_lost] == ["first_write", None, 112]
    miss = send((whole[0], Prompt(pack(range(64)), breakpoints=(Breakpoint(64),))))
    assert (miss.reason, miss.detail) == ("too_short", "the last marker is at token 63; it takes 64")


@pytest.mark.parametrize("window", [0, 25])
def test_with_checkpoints_a_marker_behind_the_read_is_remembered_only_if_it_renewed_an_entry(window):
    def after_expiry(first_markers):
        send = Server(checkpoint_slots=50, window=window)
        send(marked=first_markers)
        send(now=200)
        return send(now=501, marked=["system.0"], messages=["Hi"])

    assert after_expiry(["last"]).reason == "first_write"
    assert "last marked 301.0 s ago" in after_expiry(["system.0", "last"]).detail


@pytest.mark.parametrize("window", [0, 25])
def test_a_refusal_says_that_checkpoints_count(window):
    assert Server(budget_tokens=1200)().reason == "first_write"
    miss = Server(budget_tokens=1200, checkpoint_slots=50, window=window)()
    assert place(miss) == ("lease_refused", None, 800, 336) and "checkpoint" in miss.detail


def test_a_change_that_the_template_may_have_made_is_named(send):
    def detail(opening, day=0, **fields):
        chat, prompt = build(tools=(), system=(opening + RULES, TAIL))
        return send((replace(chat, **fields), replace(prompt, day=day))).detail

    detail("a")
    assert "template" not in detail("b")
    assert "--template-date" in detail("c", day=1)
    assert "effort" in (latest := detail("d", day=1, effort="high")) and "date" not in latest
    detail("e", template_options={"one": 1, "two": 2})
    assert "options" not in detail("f", template_options={"two": 2, "one": 1}, tools_first=True)


def test_comparison_looks_at_the_requests_and_not_at_the_cache(send):
    send()
    send(marked=())
    send(messages=HISTORY, now=9999)
    assert [send.compare("msg_0"), send.compare("msg_1")] == [None, None]
    assert send.compare("msg_9") == Comparison("previous_message_not_found")
    for change in {"betas": ["fast"]}, {"salt": "pepper"}, {"scope": "global"}:
        send(**change)
        assert send.compare() == Comparison("unavailable")
    send(messages=["Beyond the last marker."], marked=["system.0"])
    assert send.compare() is None


@pytest.mark.parametrize("other", [{"tenant": "other"}, {"salt": "pepper"}])
def test_nothing_is_learnt_about_another_tenants_or_salts_prompts(send, other):
    send()
    assert send(system=("!" + RULES, TAIL), **other) == Server()()


def test_histories_are_bounded_for_each_tenant_apart(send, monkeypatch):
    monkeypatch.setattr(misses, "MAX_REQUESTS", 4)
    send()
    for index in range(10):
        send(tenant="other", system=[prose(index, 100)])
        send(marked=())
    assert send(now=301).reason == "expired"
    send(tenant="other")
    not_found = Comparison("previous_message_not_found")
    assert [send.compare(name) == not_found for name in ("msg_0", "msg_1", "msg_19")] == [True, True, False]


def test_long_prompts_are_bounded_in_bytes(send, monkeypatch):
    monkeypatch.setattr(misses, "MAX_BYTES", 50_000)
    request = build(system=["x" * 16_000])
    for _ in range(20):
        send(request)
    assert 25_000 < len(pickle.dumps(send.finder)) < 50_000


def test_a_release_forgets_one_tenant_and_a_flush_all(send):
    for tenant in "abc":
        send(tenant=tenant)
    send.finder.forget("a")
    assert [send(tenant=tenant, now=301).reason for tenant in "ab"] == ["first_write", "expired"]
    send.finder.forget(None)
    assert send(tenant="c", now=301).reason == "first_write"


def test_no_text_or_tokens_are_kept(send):
    send(betas=["secret-beta"], salt="secret-salt")
    kept = pickle.dumps(send.finder)
    for text in (*TOOLS, RULES, *HISTORY[:3], "secret"):
        assert text[:6].encode() not in kept and pack([*map(ord, text[:6])]) not in kept
