"""Health checks. They need no key, and answer with a status alone."""

import asyncio
from contextlib import suppress

from starlette.responses import Response

from runtime.errors import EngineError, OverloadedError
from runtime.front.job import Job
from runtime.protocols.batch import submit
from runtime.protocols.call import Call
from runtime.scheduling.request import SamplingParams

HEALTH_TENANT = "(health)"


async def health(call: Call) -> Response:
    """Waits for no step, so that a long prefill does not look like a fault."""
    if not call.service.alive:
        raise EngineError("the engine has stopped")
    return Response()


async def health_generate(lock: asyncio.Lock, call: Call) -> Response:
    """Generates one token. Anybody may call this, so the checks take turns and add only one request to the queue."""
    params = SamplingParams(max_new_tokens=1, temperature=0.0)
    job = Job(id=f"health-{call.id}", tenant=HEALTH_TENANT, prompt=[0], params=params, store=False)
    with suppress(OverloadedError):  # a busy server is healthy
        async with lock:
            with await submit(call.service, [job]) as batch:
                await batch.finish()
    return Response()
