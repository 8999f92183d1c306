"""Real servers on loopback: in a thread of the test's process, or as `python -m runtime`."""

import asyncio
import os
import ssl
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import httpx

from runtime.core.startup import core_around
from runtime.embedded.flags import to_config
from runtime.front.link import Link
from runtime.front.service import Service
from runtime.http.app import create_app
from runtime.http.server import Server, bind
from runtime.http.tenants import Tenants
from runtime.scheduling.step import Limits, RunnerInfo, StepResult

ROOT = Path(__file__).parents[2]
NO_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # it trusts nobody, and so a new client loads no certificates


class ScriptedRunner:
    """Stands for a model that says `script` to every new request, and then repeats its last token."""

    def __init__(self, capacity=32768, context_length=8192, max_rows=16, step_tokens=2048):
        limits = Limits(capacity=capacity, context_length=context_length, max_rows=max_rows, step_tokens=step_tokens)
        self.info = RunnerInfo(
            limits=limits, device="cpu", backend="script", dtype="float32", kv_dtype="float32", kv_bytes_per_token=4
        )
        self.script = [100]
        self.step_s = 0.0  # the least time for each token of a reply, so that drafts end no request sooner
        self.error = None
        self._rows = {}

    def launch(self, step):
        for binding in step.bindings:
            self._rows[binding.row] = self.script, binding.num_prompt_tokens
        if self.step_s:
            time.sleep(self.step_s * max(Counter(step.sampled.tolist()).values(), default=1))
        if self.error and step.starts[0] + len(step.tokens) > 1:  # spares the engine's trial of one token
            raise self.error
        tokens = []
        for row, position in zip(step.rows[step.sampled].tolist(), step.sample_positions.tolist(), strict=True):
            script, num_prompt_tokens = self._rows[row]
            tokens.append(script[min(position - num_prompt_tokens, len(script) - 1)])
        return lambda: StepResult(tokens, scores=[[] for _ in step.scorings])


class SteadyLoop(asyncio.SelectorEventLoop):
    """Some tests move `time.monotonic` minutes ahead. A shared server must not sleep until then once it is back."""

    time = staticmethod(time.monotonic)


class LiveServer:
    """The app under uvicorn, on a free port. With a `runner` it needs no torch and no second process."""

    connect = Link

    def __init__(self, runner=None, **flags):
        self.runner = runner
        self._loop = SteadyLoop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self.run(self._start(to_config(flags)))
        self.url = self._server.url
        self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False, verify=NO_TLS)

    def run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def stats(self):
        return self.run(self.service.stats())

    def wait_for(self, running, waiting=0):
        wait_until(lambda: ((stats := self.stats()).running, stats.waiting) == (running, waiting))

    def check_idle(self):
        """No request is left in any layer, and every slot is in one place."""
        self.wait_for(running=0)
        self.run(self.service.check())
        wait_until(lambda: not self.service._jobs and not self._server._uvicorn.server_state.tasks)

    def say(self, text, then_stop=True):
        """Make a scripted runner answer with this text."""
        tokens = memoryview(self.service.codec.encode(text, "script").tokens).cast("i").tolist() if text else []
        self.runner.script = tokens + [min(self.service.model.eos_token_ids)] * then_stop

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.http.close()
        self.run(self.service.close())
        self.run(self._server.close())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _start(self, config):
        tenants = Tenants(config)
        core = core_around(self.runner) if self.runner else None
        self.service = await Service.start(config, quotas=tenants.quotas, core=core, connect=self.connect)
        self.app = create_app(self.service, tenants)
        self._server = Server(self.app, bind("127.0.0.1", 0))


@contextmanager
def server_process(*args, **options):
    """Yields the process, once it is ready, and its URL. `process.banner` is what it printed until then."""
    process = subprocess.Popen(
        [sys.executable, "-m", "runtime", "--port", "0", *map(str, args)],
        **{"cwd": ROOT, "stdout": subprocess.PIPE, "text": True, "env": os.environ} | options,
    )
    with process:
        try:
            process.banner = ""
            while not (line := process.stdout.readline()).startswith("ready on "):
                assert line, f"the server ended with the status {process.wait()}"
                process.banner += line
            yield process, line.split()[-1]
        finally:
            process.kill()


def wait_until(condition, timeout_s=60):
    """It looks less often as time goes by, since a look may be a request that keeps the server busy."""
    start = time.monotonic()
    while not condition():
        waited_s = time.monotonic() - start
        assert waited_s < timeout_s, "the condition never came true"
        time.sleep(min(0.005 + waited_s / 20, 0.1))
