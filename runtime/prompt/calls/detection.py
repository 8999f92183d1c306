"""Finds the format in which a chat template writes calls, and reconciles it with --tool-call-parser."""

import logging
from dataclasses import replace
from difflib import SequenceMatcher

from runtime.errors import ConfigError
from runtime.prompt.calls.format import Call, CallFormat
from runtime.prompt.calls.formats import FORMATS
from runtime.prompt.parser_names import find_by_name

log = logging.getLogger("radixserve")

# It has a value of each type, and its keys are not sorted.
SAMPLE = Call("ProbeCall", {"s": 'a "b"', "n": 1, "t": True, "z": None, "o": {"k": ["v", False]}}, "call00001")

_KNOWN = [format for row in FORMATS.values() for format in row]


def written_format(one_call: str, two_calls: str) -> CallFormat | None:
    """The format in these renderings, of which the first has `SAMPLE` once and the second twice."""
    found = [format for format in _KNOWN if format.write([SAMPLE]) in one_call]
    if not found:
        return None
    format = max(found, key=lambda each: len(each.write([SAMPLE])))  # one may be a part of another
    between_calls = two_calls.split(format.write_call(SAMPLE))[1:-1]
    takes_several = bool(between_calls) and not between_calls[0].strip(" \n,;")
    return replace(format, separator=between_calls[0] if takes_several else None)


def nearest_sample(rendering: str) -> str:
    """`SAMPLE` in the known format that is most like this rendering of it. It shows where a new row is off."""
    samples = [format.write([SAMPLE]) for format in _KNOWN]
    return max(samples, key=lambda sample: SequenceMatcher(None, rendering, sample, autojunk=False).ratio())


def mentioned_format(template_source: str) -> CallFormat | None:
    """The format whose tag a template tells the model to write, as Granite 3's does without rendering any call."""
    return next((format for format in _KNOWN if format.tag and format.tag in template_source), None)


def named_format(name: str | None, own: CallFormat | None) -> CallFormat | None:
    """The format that --tool-call-parser selects, given the template's `own`."""
    row = find_by_name("--tool-call-parser", name, FORMATS)
    if row is None:
        return own
    if own and any(replace(own, separator=format.separator) == format for format in row):
        return own
    if row[0].in_header:
        raise ConfigError(f"--tool-call-parser {name} needs a chat template that writes such calls; leave the flag out")
    if own:
        log.warning("--tool-call-parser %s replaces the chat template's own format, which the model knows best", name)
    return row[0]
