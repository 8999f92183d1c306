"""The processes of grammars: which requests share one, and what happens when one is stuck or gone."""

import select
import signal
import subprocess
import sys
from contextlib import ExitStack, closing

import psutil
import pytest

from runtime.core.grammar import pool as pool_module
from runtime.core.grammar.forks import Forks
from runtime.core.grammar.pool import GrammarPool
from runtime.errors import EngineError
from runtime.scheduling.masks import FirstMask, NextMask, NoMoreMasks
from tests.support.driver import grammar_of
from tests.support.server import wait_until

PAIR = grammar_of("regex", "~!")


@pytest.fixture
def pool(tiny_model):
    with closing(GrammarPool(tiny_model, select.poll())) as pool:
        yield pool


def ask(pool, *orders, count=None):
    """The outcomes by request."""
    pool.start(orders)
    outcomes = {}
    wait_until(lambda: outcomes.update(pool.take_outcomes()) or len(outcomes) >= (count or len(orders)))
    return outcomes


def only_token(masked):
    (mask,) = masked.masks
    bits = int.from_bytes(mask, "little")
    assert bits.bit_count() == 1
    return bits.bit_length() - 1


def parent(pool):
    return psutil.Process(pool._parent[0].pid)


def test_a_grammar_is_compiled_once_for_each_tenant_and_each_request_has_its_own_state(pool):
    masks = ask(pool, FirstMask(0, "a", PAIR), FirstMask(1, "a", PAIR), FirstMask(2, "b", PAIR))
    assert len(parent(pool).children()) == 2
    assert masks[0] == masks[1] == masks[2]
    second = ask(pool, NextMask(0, [only_token(masks[0])]))[0]
    assert second != masks[0]
    assert ask(pool, NextMask(1, [only_token(masks[1])]))[1] == second


def test_a_stuck_grammar_holds_up_no_other_and_ends_with_its_request(pool):
    first = ask(pool, FirstMask(0, "a", PAIR))[0]
    (stuck,) = parent(pool).children()
    stuck.suspend()
    try:
        assert list(ask(pool, NextMask(0, [only_token(first)]), FirstMask(1, "b", PAIR), count=1)) == [1]
        pool.start([NoMoreMasks(0)])
    finally:
        stuck.resume()
    wait_until(lambda: len(parent(pool).children()) == 1)


def test_the_largest_processes_end_until_the_others_fit():
    program = "import sys; held = b'x' * int(sys.argv[1]); print(flush=True); sys.stdin.read()"
    forks = Forks(limit_bytes=150 << 20)
    forks._inherited_bytes = 0  # these are no forks
    with ExitStack() as stack:
        children = []
        for megabytes in 30, 120, 60:
            command = [sys.executable, "-c", program, str(megabytes << 20)]
            child = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            child.stdout.readline()
            children.append(child)
            forks.add(child.pid)
        forks.check()
    assert [child.returncode for child in children] == [0, -signal.SIGKILL, 0]


def test_only_the_last_unused_grammars_stay(pool, monkeypatch):
    monkeypatch.setattr(pool_module, "KEPT_UNUSED", 2)
    for id in range(5):
        ask(pool, FirstMask(id, "a", grammar_of("regex", f"x{id}")))
        pool.start([NoMoreMasks(id)])
    wait_until(lambda: len(parent(pool).children()) == 2)
    kept = parent(pool).children()
    ask(pool, FirstMask(5, "a", grammar_of("regex", "x4")))
    assert parent(pool).children() == kept


def test_killed_processes_fail_their_own_requests_and_are_replaced(pool):
    mask = ask(pool, FirstMask(0, "a", PAIR))[0]
    old = parent(pool)
    for process in *old.children(), old:
        process.kill()
    wait_until(lambda: old.status() == psutil.STATUS_ZOMBIE)
    assert isinstance(ask(pool, count=1)[0], EngineError)
    assert ask(pool, NoMoreMasks(0), FirstMask(1, "a", PAIR), count=1) == {1: mask}


def test_a_large_unused_grammar_does_not_stay(pool, monkeypatch):
    monkeypatch.setattr(pool_module, "_KEPT_BYTES", 2**20)
    ask(pool, FirstMask(0, "a", grammar_of("json_schema", {"enum": [f"value {i}" for i in range(5000)]})))
    pool.start([NoMoreMasks(0)])
    wait_until(lambda: not parent(pool).children())
