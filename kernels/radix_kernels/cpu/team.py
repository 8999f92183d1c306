"""The threads that run kernels.

A *task* is a kernel, a count of items and the kernel's arguments, as 64-bit words. Each thread starts on its own
run of consecutive items, so that it streams through memory, and then takes what is left of the others' runs.
The caller works too, and waits only for items that were taken: a helper that the system has not scheduled delays
nobody. A thread with nothing to do spins briefly, then yields its core, then sleeps.
"""

from __future__ import annotations

import ctypes
import math
import mmap
import queue
import struct
import threading
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from radix_kernels.cpu.compiler import Words, address_of, inline, instruction, native, subroutine
from radix_kernels.cpu.memory import aligned
from radix_kernels.cpu.target import IS_X86
from radix_kernels.cpu.vector import I64, call

_MAX_ARGUMENTS = 22
_TASK_WORDS = 2 + _MAX_ARGUMENTS
_TASK = struct.Struct(f"{_TASK_WORDS}q")
_PADDING = (0,) * _TASK_WORDS

# The threads share an array of words, the board. Words that different threads write lie on different cache lines.
_LINE = 16
_THREADS, _SCRATCH, _SCRATCH_BYTES, _YIELD, _SLEEP = range(5)  # settings; the last two are addresses of C functions
_EPOCH = _LINE  # counts the tasks, so that helpers notice a new one
_CURRENT = _LINE + 1  # the address of the task that runs now
_UNFINISHED = 2 * _LINE  # the number of its items that are not done
_CURSORS = 3 * _LINE  # one line for each thread: the end of its run in the high half, the next item in the low half
_LOW_HALF = 0xFFFFFFFF

_SPINS = 1000  # some 20 microseconds
_YIELDS = 4000  # a few milliseconds, which bridge the gap between two steps
_NAP_US = 50


Task = tuple[int, ...]  # (kernel, items, *arguments) calls `kernel(item, scratch, *arguments)` for each item


def encode(tasks: Iterable[Task]) -> bytes:
    return b"".join([_TASK.pack(*task, *_PADDING[len(task) :]) for task in tasks])


@instruction
def _read(_: Any, word: Any) -> Any:
    return types.int64(word), lambda _c, builder, _s, args: builder.load_atomic(args[0], "acquire", 8)


@instruction
def _write(_: Any, word: Any, value: Any) -> Any:
    def emit(_c: Any, builder: Any, _s: Any, args: Any) -> None:
        builder.store_atomic(args[1], args[0], "release", 8)

    return types.void(word, types.int64), emit


@instruction
def _fetch_add(_: Any, word: Any, value: Any) -> Any:
    return types.int64(word, types.int64), lambda _c, builder, _s, args: builder.atomic_rmw("add", *args, "acq_rel")


@instruction
def _pause(_: Any) -> Any:
    def emit(_c: Any, builder: Any, _s: Any, _a: Any) -> None:
        if IS_X86:
            call(builder, "llvm.x86.sse2.pause", ir.VoidType())

    return types.void(), emit


def _emit_call(builder: Any, address: Any, *args: Any) -> None:
    builder.call(builder.inttoptr(address, ir.FunctionType(ir.VoidType(), [I64] * len(args)).as_pointer()), args)


@instruction
def _call_libc(_: Any, address: Any, argument: Any) -> Any:
    return types.void(types.int64, types.int64), lambda _c, builder, _s, args: _emit_call(builder, *args)


@instruction
def _call_kernel(_: Any, address_of_task: Any, item: Any, scratch: Any) -> Any:
    """Call a task's kernel with all the task's words, the padding too.

    That is safe: in every C calling convention of a 64-bit CPU, a function ignores words beyond its own parameters.
    """

    def emit(_c: Any, builder: Any, _s: Any, args: Any) -> None:
        first = builder.inttoptr(args[0], I64.as_pointer())
        words = [builder.load(builder.gep(first, [I64(index)])) for index in range(_TASK_WORDS)]
        _emit_call(builder, words[0], args[1], args[2], *words[2:])

    return types.void(types.int64, types.int64, types.int64), emit


@inline
def _has_item(cursor: int) -> bool:
    return cursor & _LOW_HALF < cursor >> 32


@subroutine
def _work(board: Words, thread: int) -> None:
    """Run items from this thread's own run, and then from the others', until none is left.

    The task is read only after an item is taken, because it cannot be replaced while one of its items is unfinished.
    """
    done = 0
    for turn in range(board[_THREADS]):
        cursor = board + _CURSORS + (thread + turn) % board[_THREADS] * _LINE
        while _has_item(_read(cursor)):
            taken = _fetch_add(cursor, 1)
            if _has_item(taken):
                scratch = board[_SCRATCH] + thread * board[_SCRATCH_BYTES]
                _call_kernel(board[_CURRENT], taken & _LOW_HALF, scratch)
                done += 1
    if done:
        _fetch_add(board + _UNFINISHED, -done)


@inline
def _wait(board: Words, waited: int) -> None:
    """Wait once. The longer a thread has waited, the more of its core it gives up."""
    if waited < _SPINS:
        _pause()
    elif waited < _SPINS + _YIELDS:
        _call_libc(board[_YIELD], 0)
    else:
        _call_libc(board[_SLEEP], _NAP_US)


def _lead(board: Words, tasks: Words, count: int) -> None:
    """The calling thread's loop: deal out each task, work on it, and wait until it is done."""
    threads = board[_THREADS]
    for index in range(count):
        current = tasks + index * _TASK_WORDS
        items = current[1]
        if items == 1:
            _call_kernel(address_of(current), 0, board[_SCRATCH])
            continue
        board[_CURRENT] = address_of(current)
        _write(board + _UNFINISHED, items)
        for thread in range(threads):
            first = items * thread // threads
            end = items * (thread + 1) // threads
            _write(board + _CURSORS + thread * _LINE, end << 32 | first)
        _write(board + _EPOCH, board[_EPOCH] + 1)
        _work(board, 0)
        waited = 0
        while _read(board + _UNFINISHED):
            _wait(board, waited)
            waited += 1


def _help(board: Words, thread: int) -> None:
    """A helper's loop: work on each new task. It returns once no task has come for a while."""
    seen = -1
    waited = 0
    while waited < _SPINS + _YIELDS:
        epoch = _read(board + _EPOCH)
        if epoch != seen:
            _work(board, thread)
            seen = epoch
            waited = 0
        _wait(board, waited)
        waited += 1


def _bind(function: Any, *parameters: Any) -> Any:
    """Compile a function for calls from Python. Through ctypes, they release the interpreter's lock."""
    return ctypes.CFUNCTYPE(None, *parameters)(native(function).address)


class _Helper(threading.Thread):
    """A thread that sleeps until its alarm gets True, helps while there is work, and ends when it gets False."""

    def __init__(self, board: np.ndarray, index: int, asleep: list[_Helper]) -> None:
        super().__init__(name=f"radix-kernels-{index}", daemon=True)
        self._help = _bind(_help, ctypes.c_void_p, ctypes.c_int64)
        self._board = board
        self._index = index
        self._asleep = asleep
        self.alarm: queue.SimpleQueue[bool] = queue.SimpleQueue()
        asleep.append(self)
        self.start()

    def run(self) -> None:
        while self.alarm.get():
            self._help(self._board.ctypes.data, self._index)
            self._asleep.append(self)


class Team:
    """The calling thread and `threads - 1` helpers, which end with the team. It takes one caller at a time."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._lead = _bind(_lead, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int64)
        self._board = aligned(8 * (_CURSORS + threads * _LINE)).view(np.int64)
        self._board_address = self._board.ctypes.data
        libc = ctypes.CDLL(None)
        self._board[_THREADS] = threads
        for word, function in ((_YIELD, libc.sched_yield), (_SLEEP, libc.usleep)):
            self._board[word] = ctypes.cast(function, ctypes.c_void_p).value or 0
        self._asleep: list[_Helper] = []
        for index in range(1, threads):
            helper = _Helper(self._board, index, self._asleep)
            weakref.finalize(self, helper.alarm.put, False)

    def reserve(self, scratch_floats: int) -> None:
        """Give each thread at least so much scratch memory."""
        size = math.ceil(4 * scratch_floats / mmap.PAGESIZE) * mmap.PAGESIZE
        if size > self._board[_SCRATCH_BYTES]:
            self._scratch = aligned(size * self.threads)
            self._board[_SCRATCH] = self._scratch.ctypes.data
            self._board[_SCRATCH_BYTES] = size

    def run(self, tasks: bytes) -> None:
        """Run encoded tasks, one after the other."""
        for _ in range(len(self._asleep)):
            self._asleep.pop().alarm.put(True)
        self._lead(self._board_address, tasks, len(tasks) // _TASK.size)
