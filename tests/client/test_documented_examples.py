"""The examples of these pages print what their comments say. The tokenizer is the real one; the model is scripted."""

import re

import pytest

from tests.support.server import ROOT, LiveServer, ScriptedRunner


@pytest.mark.real_model
@pytest.mark.parametrize(
    "page",
    ["README.md", *(f"docs/{name}.md" for name in ("prompt-caching", "losses", "clients", "checkpoints", "responses"))],
)
def test_the_examples_print_what_they_say(page, capsys):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    not_dependencies = re.compile("litellm|langchain|from agents ")
    code = "\n".join(block for block in blocks if not not_dependencies.search(block))
    expected = re.findall(r"^print\(.*\)  # (.*)$", code, re.MULTILINE)
    with LiveServer(ScriptedRunner()) as server:
        server.say("An apple.")
        capsys.readouterr()
        exec(code.replace("http://127.0.0.1:30000", server.url), {})
    assert expected and capsys.readouterr().out.splitlines() == expected
