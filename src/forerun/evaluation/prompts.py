"""Prompt files: text with a prompt on each line, JSON Lines, or a JSON list."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from forerun.engine.request import Prompt
from forerun.files import parse_json, read_text
from forerun.llm import LLM


class Sample(NamedTuple):
    prompt: str | list[dict[str, Any]]  # plain text, or a conversation
    category: str = "all"


def built_in(name: str) -> Path:
    return Path(__file__).parent / "data" / f"{name}.jsonl"


def tokenized(llm: LLM, sample: Sample) -> Prompt:
    if isinstance(sample.prompt, str):
        return llm._parts.intake.prompt(sample.prompt)
    return llm._chat_prompt(sample.prompt)


def read_prompts(path: Path) -> list[Sample]:
    if not path.exists():
        raise ValueError(f"the prompt file {path} does not exist")
    samples = [_sample(row, place) for place, row in _rows(path)]
    if not samples:
        raise ValueError(f"{path} has no prompts")
    return samples


def _rows(path: Path) -> Iterator[tuple[str, Any]]:
    text = read_text(path)
    with suppress(json.JSONDecodeError, RecursionError):
        whole = json.loads(text)
        if isinstance(whole, list | dict):
            rows = whole if isinstance(whole, list) else [whole]
            return ((f"{path}, item {number}", row) for number, row in enumerate(rows, 1))
    # Not splitlines(): it also breaks at characters that JSON strings may hold.
    lines = [
        (f"{path}, line {n}", line) for n, line in enumerate(text.split("\n"), 1) if line.strip()
    ]
    if path.suffix.lower() in (".json", ".jsonl", ".ndjson") or text.lstrip().startswith('{"'):
        return ((place, parse_json(line, place)) for place, line in lines)
    return ((place, line.rstrip()) for place, line in lines)


def _sample(row: Any, place: str) -> Sample:
    if isinstance(row, str) and row:
        return Sample(row)
    if isinstance(row, dict):
        fields = {key.strip().lower(): value for key, value in row.items()}
        category = str(fields.get("category") or "all")
        if isinstance(turns := fields.get("turns"), list) and turns:  # as Spec-Bench and MT-Bench
            fields.setdefault("messages", [{"role": "user", "content": turns[0]}])
        for key, kind in (("messages", list), ("prompt", str)):
            if isinstance(fields.get(key), kind) and fields[key]:
                return Sample(fields[key], category)
    raise ValueError(f'{place} must be a string, or an object with a "prompt" or "messages"')
