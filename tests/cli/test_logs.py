"""Every line on stderr has a time and a level, whichever process or library it comes from."""

import logging
import os
import subprocess
import sys

import pytest

from runtime import logs
from runtime.cli.flags import parse
from runtime.config import Config
from runtime.embedded.flags import to_config
from runtime.wire.process import kill, spawn
from tests.support.faults import STAMP, unstamped
from tests.support.server import ROOT, wait_until

FORGED = "2026-01-01 00:00:00 CRITICAL forged"


def run(script, **options):
    options = {"stderr": subprocess.PIPE, "text": True, "cwd": ROOT, "timeout": 120} | options
    return subprocess.run([sys.executable, "-c", script], **options)


def record(text):
    return logging.makeLogRecord({"levelname": "INFO", "msg": text})


@pytest.mark.parametrize("separator", ["\n", "\r", "\r\n", "\x0b", "\x85", "\u2028", "\x1b[1G", "\udc80\n"])
def test_no_text_can_pass_for_a_record(separator):
    first, *others = logs.LineFormatter().format(record(f"café{separator}{FORGED}")).splitlines()
    assert STAMP.match(first) and "café" in first and first.isprintable()
    assert all(line[STAMP.match(line).end() :].startswith("| ") for line in others)


def test_the_level_may_be_in_capitals():
    for args in ["--log-level", "DEBUG"], ["--log-level=Debug"]:
        config, _ = parse(Config, [*args, "--model", "Org/Name"], prog="", description="")
        assert (config.log_level, config.model_path) == ("debug", "Org/Name")
    assert to_config({"log_level": "ERROR"}).log_level == "error"


NOISE = """
import asyncio, logging, threading, warnings
from runtime import logs
logs.take_over(logs.BackgroundHandler(), {level!r})
logging.getLogger("radixserve").info("ours")
logging.getLogger("uvicorn.error").info("chatter")
logging.getLogger("uvicorn.error").warning("a library")
warnings.warn("a warning")
asyncio.new_event_loop().call_exception_handler(dict(message="from asyncio"))
thread = threading.Thread(target=lambda: 1 / 0)
thread.start()
thread.join()
type("Thing", (), dict(__del__=lambda _: [][0]))()
raise KeyError("at last")
"""


@pytest.mark.parametrize(("level", "num_shown"), [("info", 7), ("warning", 6), ("error", 3), ("critical", 2)])
def test_libraries_warnings_and_tracebacks_are_stamped_and_obey_the_level(level, num_shown):
    log = run(NOISE.format(level=level)).stderr
    by_severity = ["KeyError", "ZeroDivisionError", "from asyncio", "IndexError", "a warning", "a library", "ours"]
    assert [each for each in [*by_severity, "chatter"] if each in log] == by_severity[:num_shown]
    assert not unstamped(log)


CHILD = f"""
import logging, os
from runtime.wire.process import join_parent
join_parent()
os.write(2, b'\\xff native\\n[50, "{FORGED}"]\\nno newline')
logging.getLogger("radixserve").debug("detail")
logging.getLogger("radixserve").error("two\\nlines")
os.abort()
"""


def test_a_childs_records_keep_their_level_and_what_it_prints_gets_one(tmp_path, monkeypatch, caplog):
    (tmp_path / "noisy_child.py").write_text(CHILD)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)  # for a core dump
    caplog.set_level(logging.INFO, "radixserve")
    child, connection = spawn("noisy_child", name="rank 7")
    with connection:
        child.wait()
        wait_until(lambda: "noisy_child.py" in caplog.text)  # the place of the crash
        kill(child)
    assert [(each.levelname, each.message) for each in caplog.records[:4]] == [
        ("WARNING", r"rank 7 printed: \xff native"),
        ("WARNING", f'rank 7 printed: [50, "{FORGED}"]'),
        ("WARNING", "rank 7 printed: no newline"),
        ("ERROR", "rank 7: two\nlines"),
    ]


def test_a_reader_that_stalls_costs_records_and_is_told_how_many(monkeypatch):
    monkeypatch.setattr(logs, "_MAX_BACKLOG_BYTES", 10_000)
    read_end, write_end = os.pipe()
    handler = logs.BackgroundHandler(write_end)
    for _ in range(1000):  # far more than a pipe holds
        handler.handle(record("x" * 1000))
    counts = []
    with open(read_end) as lines, open(write_end):
        while sum(counts) < 1000:
            line = next(lines)
            counts.append(int(line.split()[3]) if "records are missing" in line else 1)
    assert sum(counts) == 1000 and max(counts) > 1


def test_a_reader_that_stalls_does_not_hold_up_the_exit():
    script = (
        "from runtime import logs\n"
        "logs._FLUSH_S = 0.01\n"
        "logs.take_over(logs.BackgroundHandler(), 'info')\n"
        "logs.log.info('x' * 10**6)\n"
        "logs.write_last_line('the end')\n"
        "raise SystemExit(3)"
    )
    read_end, write_end = os.pipe()
    with open(read_end), open(write_end) as stderr:
        assert run(script, stderr=stderr).returncode == 3


HOST = """
import logging, sys
from runtime import Engine
with Engine({model!r}, attention_backend="torch", threads=1, cache_dir="/dev/null/folder", **{flags}) as engine:
    engine.generate("a", dict(max_new_tokens=1))
    assert not logging.root.handlers and logging.root.level == logging.WARNING and sys.excepthook is sys.__excepthook__
    logging.basicConfig(format="host: %(message)s")
    logging.getLogger("radixserve").error("once")
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "levels"),
    [({}, {"WARNING"}), ({"log_level": "INFO"}, {"WARNING", "INFO"}), ({"log_level": "error"}, set())],
)
def test_an_engine_stamps_its_cores_lines_and_leaves_its_hosts_logging_alone(tiny_model, flags, levels):
    done = run(HOST.format(model=str(tiny_model), flags=flags))
    assert done.returncode == 0 and unstamped(done.stderr) == ["host: once"], done.stderr
    assert {match[1] for match in STAMP.finditer(done.stderr)} == levels
    assert ("WARNING core: " in done.stderr) == ("WARNING" in levels)
