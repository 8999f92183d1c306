"""`--request-log` on a disk that hangs or is full. A named pipe that nobody reads stands for the first."""

import os
from functools import partialmethod

import pytest

from runtime.front import request_log
from runtime.front.request_log import RequestLog
from tests.support.server import LiveServer, ScriptedRunner, wait_until

BODY = {"text": "a", "sampling_params": {"max_new_tokens": 1}}


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(request_log, "_OPEN_S", 0.05)
    monkeypatch.setattr(RequestLog, "close", partialmethod(RequestLog.close, timeout_s=0.05))


@pytest.mark.parametrize("hangs_at_start", [True, False])
def test_a_disk_that_hangs_holds_up_no_start_request_or_stop(tiny_model, tmp_path, impatient, caplog, hangs_at_start):
    path = tmp_path / "log"
    if hangs_at_start:
        os.mkfifo(path)
    with LiveServer(ScriptedRunner(), model=tiny_model, request_log=path) as server:
        if not hangs_at_start:
            wait_until(path.with_suffix(".key").exists)
            path.unlink()
            os.mkfifo(path)
        assert [server.http.post("/generate", json=BODY).status_code for _ in range(3)] == [200] * 3
        server.check_idle()
    assert "3 of 3 requests are missing" in caplog.text


def test_a_full_disk_costs_one_warning_and_writing_resumes(tiny_model, tmp_path, caplog):
    caplog.set_level("INFO", "radixserve")
    path = tmp_path / "log"
    path.symlink_to("/dev/full")
    with LiveServer(ScriptedRunner(), model=tiny_model, request_log=path) as server:
        assert server.http.post("/generate", json=BODY).status_code == 200
        wait_until(lambda: "No space left" in caplog.text)
        path.unlink()
        assert server.http.post("/generate", json=BODY).status_code == 200
    assert path.read_text().count("\n") == 1 and "1 of 2 requests are missing" in caplog.text
