"""A tiny checkpoint for each family, written by `transformers`, so that no name or shape in it comes from our code.

A new family needs one entry in `cases.py`, or in `window_cases.py` if its layers slide.
"""

from tests.support.families import cases
from tests.support.families.cases import LLAMA, QWEN3_5, QWEN3_5_MOE, QWEN3_MOE
from tests.support.families.checkpoints import change_tensors, load_oracle, read_tensors, write_case
from tests.support.families.configs import CONTEXT, Case, case, changed, gemma, longrope, qwen3_5, without
from tests.support.families.window_cases import (
    GEMMA3,
    GEMMA4,
    GEMMA4_SMALL,
    GEMMA4_UNIFIED,
    GPT_OSS,
    WINDOW,
    WINDOW_CASES,
)

CASES = cases.CASES | WINDOW_CASES

__all__ = [
    "CASES",
    "CONTEXT",
    "GEMMA3",
    "GEMMA4",
    "GEMMA4_SMALL",
    "GEMMA4_UNIFIED",
    "GPT_OSS",
    "LLAMA",
    "QWEN3_5",
    "QWEN3_5_MOE",
    "QWEN3_MOE",
    "WINDOW",
    "WINDOW_CASES",
    "Case",
    "case",
    "change_tensors",
    "changed",
    "gemma",
    "load_oracle",
    "longrope",
    "qwen3_5",
    "read_tensors",
    "without",
    "write_case",
]
