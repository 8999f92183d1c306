"""Waits for the first of several coroutines, as a handler does beside a watch on its connection."""

import asyncio
from collections.abc import Coroutine
from typing import Any


async def first_of(*coroutines: Coroutine[Any, Any, Any]) -> Any:
    """The outcome of whichever ends first. The others are cancelled, and have cleaned up when this returns."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        outcomes = await asyncio.gather(*tasks, return_exceptions=True)
    for outcome in outcomes:
        if isinstance(outcome, Exception):
            raise outcome
    return next(outcome for outcome in outcomes if not isinstance(outcome, BaseException))
