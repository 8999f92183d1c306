"""Gives freed memory back to the system.

glibc keeps what each thread has freed, for that thread to use again. Tokenizing a long prompt takes hundreds of
megabytes for a moment, so a server would come to hold that much for each of its worker threads.
"""

import asyncio
import ctypes
import gc
import platform
import time

_INTERVAL_S = 2.0
_LEAST_COLLECTION_INTERVAL_S = 10.0
_COLLECTION_SHARE = 0.001  # of the time; a collection holds up every stream
_M_TRIM_THRESHOLD = -1  # these two are from malloc.h
_M_MMAP_THRESHOLD = -3
_THRESHOLD_BYTES = 4 << 20


def trim() -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


async def keep_trimming() -> None:
    """Runs until it is cancelled."""
    if platform.libc_ver()[0] != "glibc":
        await asyncio.Event().wait()
    libc = ctypes.CDLL(None)
    # A trim leaves the free end of each thread's heap alone. Left to itself, glibc lets that grow to 64 MiB.
    libc.mallopt(_M_TRIM_THRESHOLD, _THRESHOLD_BYTES)
    libc.mallopt(_M_MMAP_THRESHOLD, _THRESHOLD_BYTES)
    while True:
        await asyncio.sleep(_INTERVAL_S)
        await asyncio.to_thread(trim)


async def keep_collecting() -> None:
    """Frees reference cycles, of which each closed connection leaves one. Runs until it is cancelled.

    Python goes by counts of objects, so on a server that is not very busy they would pile up for hours.
    """
    took_s = 0.0
    while True:
        await asyncio.sleep(max(_LEAST_COLLECTION_INTERVAL_S, took_s / _COLLECTION_SHARE))
        start_s = time.thread_time()
        gc.collect()
        took_s = time.thread_time() - start_s
