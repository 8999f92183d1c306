"""What a caller can see of drafts tells nothing of other tenants' text. `bench.timing_leak` adds the times."""

import pytest

from bench.timing_leak import mann_whitney
from runtime.scheduling import speculation
from tests.support.chats import prose
from tests.support.dashboard import keyed_flags
from tests.support.drafters import FreeRows
from tests.support.server import LiveServer, ScriptedRunner

SECRET = prose("secret", 40)
DECOY = prose("decoy", 40)


class WatchedRunner(ScriptedRunner):
    """A step's tokens decide its time, and the size of its chunk in a stream."""

    def launch(self, step):
        self.steps.append(step.tokens.tolist())
        return super().launch(step)


def test_only_a_callers_own_replies_change_its_steps(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(speculation, "RowCost", FreeRows)
    with LiveServer(WatchedRunner(), **keyed_flags(tiny_model, tmp_path)) as server:

        def generate(key, reply, prompt, salt=None):
            server.say(reply)
            server.runner.steps = []
            body = {"text": prompt, "sampling_params": {"max_new_tokens": 1000}, "cache_salt": salt}
            meta = server.http.post("/generate", json=body, headers={"x-api-key": key}).json()["meta_info"]
            server.check_idle()
            return {name: value for name, value in meta.items() if name.startswith("spec_")}, server.runner.steps

        def probe_after(reply, key, salt=None):
            server.http.post("/flush_cache", headers={"x-api-key": "admin-key"}).raise_for_status()
            generate(key, reply, "Tell me", salt)
            return generate("acme-key", SECRET, "Guess")

        unaided = probe_after(DECOY, "globex-key")
        assert probe_after(SECRET, "globex-key") == unaided
        assert probe_after(SECRET, "acme-key", "salt") == unaided
        own, _ = probe_after(SECRET, "acme-key")
        assert own["spec_verify_ct"] < unaided[0]["spec_verify_ct"] / 2


def test_the_benchmarks_statistic_allows_for_ties():
    assert mann_whitney([48] * 50, [48] * 50) == 1
    assert mann_whitney([1, 2, 2, 3], [3, 2, 1, 2]) == 1
    # For two values it is Pearson's test of a 2 by 2 table, times (n - 1) / n: here z squared is 10 * 39 / 40.
    assert mann_whitney([0] * 15 + [1] * 5, [0] * 5 + [1] * 15) == pytest.approx(0.001793, rel=1e-3)
