"""The examples and the README's snippets run, on the smallest model in place of the larger ones."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
from chatting import scripted, tool_loop

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
README = PAGES[0].read_text()
EXAMPLES = {path.name: path.read_text() for path in sorted((ROOT / "examples").glob("*.py"))}


def smallest(text):
    return re.sub(r"HuggingFaceTB/SmolLM2-[\w.]+-Instruct", tiny.SMOL_135M, text)


def run(*words, folder, stdin=""):
    done = subprocess.run(
        [sys.executable, *words], cwd=folder, input=stdin, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_tool_loop(roomy, tmp_path, monkeypatch):
    with scripted(roomy, tmp_path, monkeypatch) as server:
        server.script = lambda prompt: tool_loop(prompt).replace('"tide"', '"high_tide"')
        shown = run("-c", EXAMPLES["tool_loop.py"], f"{server.url}/v1", folder=tmp_path)
    assert shown == '[high_tide({"port": "Oban"})]\nAt 12:04.\n'


@pytest.mark.parametrize("name", sorted(EXAMPLES.keys() - {"tool_loop.py"}))
@pytest.mark.sweep("^(?!train_)")
def test_examples(name, smol, tmp_path):
    (tmp_path / "prompts.txt").write_text("".join(f"Two and {n} are\n" for n in range(3)))
    script = smallest(EXAMPLES[name])
    script = script.replace('"--minutes"', '"--max-tokens=8", "--width=32", "--minutes"')
    assert len(run("-c", script, "prompts.txt", "0.02", folder=tmp_path)) > 50


def test_the_readmes_snippets(smol, tmp_path):
    (script,) = re.findall(r"```python\n(.*?)```", smallest(README), re.DOTALL)
    assert "Paris" in run("-c", script, folder=tmp_path)
    command, _ = re.findall(r"^forerun chat [^#\n]*", smallest(README), re.MULTILINE)
    words = [*shlex.split(command), "--temperature=0", "--max-tokens=30"]
    assert "Paris" in run("-m", *words, folder=tmp_path, stdin="What is the capital of France?\n")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for target in re.findall(r"\]\((?!http)([^)]+)\)", prose):
        name, _, anchor = target.partition("#")
        text = (page.parent / name if name else page).read_text()
        headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
        anchors = {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}
        assert not anchor or anchor in anchors, target
