"""The manual agrees with the product: its links and paths lead somewhere, and it lists what exists and nothing else."""

import dataclasses
import re
from pathlib import Path

import pytest

from runtime.analysis.inspection import Inspection
from runtime.cli.explain import Explain
from runtime.cli.inspect import InspectFlags
from runtime.cli.simulate import Simulate
from runtime.flags.settings import FlagReader
from runtime.model import families
from runtime.prompt.calls.formats import FORMATS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
FOLDERS = "bench", "docs", "kernels", "radix", "runtime", "tests"
FOREIGN_FLAGS = "--bare", "--build-arg", "--continue", "--entrypoint", "--gpus", "--rows", "--sglang", "--shm-size"


def read(path):
    return (ROOT / path).read_text(encoding="utf-8")


def prose(path):
    return re.sub(r"```.*?```", "", read(path), flags=re.DOTALL)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def resolves(link, page):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    return target.exists() and (not anchor or anchor in anchors(target))


def missing(names, page):
    text = read(page)
    return [name for name in names if not re.search(rf"[` ]{re.escape(name)}[` ]", text)]


def flags_of(kind):
    """Those of a command, including the ones of a group inside it."""
    for field in dataclasses.fields(kind):
        if dataclasses.is_dataclass(field.default_factory):
            yield from flags_of(field.default_factory)
        elif field.default is not dataclasses.MISSING:
            yield "--" + field.name.replace("_", "-")


OWN_FLAGS = {*flags_of(InspectFlags), *flags_of(Explain), *flags_of(Simulate), "--config", "--version"}


@pytest.mark.parametrize("page", PAGES + NOTEBOOKS, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    links = re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page))
    assert [link for link in links if not resolves(link, page)] == []


def test_the_source_names_only_pages_that_exist():
    sources = [path for folder in FOLDERS for path in (ROOT / folder).rglob("*.py")]
    links = {link for path in sources for link in re.findall(r"\bdocs/[\w-]+\.md(?:#[\w-]+)?", read(path))}
    assert [link for link in links if not resolves(link, PAGES[0])] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_paths_and_modules_exist(page):
    paths = re.findall(rf"(?<![\w/.])(?:{'|'.join(FOLDERS)})/[\w./-]*[\w/]", read(page))
    assert [path for path in paths if "MODEL_TYPE" not in path and not (ROOT / path).exists()] == []
    modules = [name.replace(".", "/") for name in re.findall(r"\b(?:bench|tests)(?:\.\w+)+", read(page))]
    assert [name for name in modules if not (ROOT / name).is_dir() and not (ROOT / f"{name}.py").exists()] == []


def test_every_flag_is_listed():
    assert missing(OWN_FLAGS, "docs/configuration.md") == []


def test_every_flag_in_the_prose_exists():
    text = re.sub(r"`(bench\.|tests\.|pip )[^`]*`", "", "".join(map(prose, PAGES)))
    named = set(re.findall(r"[` ](--[a-z][\w-]*)", text))
    reader = FlagReader(InspectFlags, from_text=True)
    others = named - OWN_FLAGS - set(FOREIGN_FLAGS)
    assert [flag for flag in others if not reader.find(flag.removeprefix("--"))] == []


def test_the_routes_are_those_of_the_server():
    def unnamed(route):
        return re.sub(r"\{.*?\}", "{}", route)

    pinned = re.findall(r"^/\S*", read("tests/public_surface.txt"), re.MULTILINE)
    section = read("docs/api.md").partition("## Routes")[2].partition("\n## ")[0]
    listed = re.findall(r"`(?:[A-Z]+ )?(/\S*)`", section)
    assert set(map(unnamed, listed)) == set(map(unnamed, pinned)) - {"/{}"}


def test_every_family_call_format_and_field_of_inspect_is_listed():
    assert missing(families.model_types(), "docs/choose-a-model.md") == []
    assert missing([names[0] for names in FORMATS], "docs/connect-an-agent.md") == []
    assert missing([field.name for field in dataclasses.fields(Inspection)], "docs/configuration.md") == []
