"""Lets a kernel start while the one before it still runs: programmatic dependent launch, from Hopper on.

A kernel that is launched this way is *chained*. It calls `await_inputs` in every program, before it reads anything
that a kernel wrote and before it writes at all. Only the weights and the step's plan may be read earlier.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def await_inputs(CHAINED: tl.constexpr):
    """Let the next kernel start, and wait until the previous one has finished."""
    if CHAINED:
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def prefetch(pointers, NUM_BYTES: tl.constexpr):
    """Start moving NUM_BYTES from each pointer into the L2 cache. Both must be multiples of 16."""
    sizes = tl.full(pointers.shape, NUM_BYTES, tl.int32)
    tl.inline_asm_elementwise(
        "cp.async.bulk.prefetch.L2.global [$1], $2; // $0", "=r,l,r", [pointers, sizes], tl.int32, False, 1
    )


@triton.jit
def prefetch_once(pointers, NUM_BYTES: tl.constexpr):
    """The same for fewer pointers than there are threads, of which several hold each. Only the first ones ask."""
    sizes = tl.full(pointers.shape, NUM_BYTES, tl.int32)
    count = tl.full(pointers.shape, pointers.numel, tl.int32)
    tl.inline_asm_elementwise(
        "{ .reg .pred asks; mov.u32 $0, %tid.x; setp.lt.u32 asks, $0, $3; "
        "@asks cp.async.bulk.prefetch.L2.global [$1], $2; }",
        "=&r,l,r,r",
        [pointers, sizes, count],
        tl.int32,
        False,
        1,
    )
