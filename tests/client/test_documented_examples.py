"""The examples of these pages print what their comments say. The tokenizer is the real one; the model is scripted."""

import re

import pytest

from tests.support.server import ROOT, LiveServer, ScriptedRunner


@pytest.mark.real_model
@pytest.mark.parametrize(
    "page", ["README.md", "docs/connect-an-agent.md", "docs/get-hits.md", "docs/find-out-why-not.md"]
)
def test_the_examples_print_what_they_say(page, capsys):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    left_out = re.compile("litellm|from agents |json_schema")  # not installed, or not what the script says
    code = "\n".join(block for block in blocks if not left_out.search(block))
    expected = re.findall(r"^print\(.*\)  # (.*)$", code, re.MULTILINE)
    with LiveServer(ScriptedRunner()) as server:
        server.say("An apple.")
        capsys.readouterr()
        exec(code.replace("http://127.0.0.1:30000", server.url), {})
    assert expected and capsys.readouterr().out.splitlines() == expected
