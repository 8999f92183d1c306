"""The service with its core in a thread, for tests that start and stop it often."""

import asyncio
import itertools
from contextlib import contextmanager

from msgspec.structs import replace

from runtime.config import Config
from runtime.core.startup import core_around
from runtime.front.job import Job
from runtime.front.service import Service
from runtime.scheduling.request import SamplingParams


class Running:
    def __init__(self, loop, service):
        self.wait = loop.run_until_complete
        self.service = service
        self._ids = itertools.count()
        self._breakpoints = ()
        encode = service._preparer.encode  # token prompts have no markers of their own
        service._preparer.encode = lambda *args: replace(encode(*args), breakpoints=self._breakpoints)

    def job(self, prompt, breakpoints=(), tenant="a", params=None, **fields):
        self._breakpoints = tuple(breakpoints)
        params = params or SamplingParams(max_new_tokens=3, temperature=0, top_logprobs=0)
        fields = {"id": str(next(self._ids)), "ignore_eos": True, "seed": 0} | fields
        return Job(tenant=tenant, prompt=prompt, params=params, **fields)

    def ask(self, *args, **kwargs):
        """Returns the admission, and the logprobs of the output."""

        async def run():
            with await self.service.submit(self.job(*args, **kwargs)) as generation:
                logprobs = []
                while outputs := await generation.next():
                    logprobs += [logprob for output in outputs for logprob in output.logprobs]
                return await generation.admission(), logprobs

        return self.wait(run())

    def probe(self, *args, **kwargs):
        return self.wait(self.service.probe(self.job(*args, **kwargs)))

    def settle(self):
        """Wait until every write is over, and return the stats."""
        while True:
            stats = self.wait(self.service.stats())
            if not any(tier.pending for tier in stats.tiers):
                return stats
            self.wait(asyncio.sleep(0.001))


@contextmanager
def running(model, runner, quotas=None, **flags):
    with asyncio.Runner() as driver:
        config = Config(model_path=str(model), **{"min_cacheable_tokens": 16} | flags)
        service = driver.run(Service.start(config, quotas, core=runner and core_around(runner)))
        try:
            yield Running(driver.get_loop(), service)
            driver.run(service.check())
        finally:
            driver.run(service.close())
