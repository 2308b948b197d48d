"""Reads the prompts that measurements and training run on."""

from pathlib import Path
from typing import Any, NamedTuple

from forerun.chat.conversation import Conversation
from forerun.engine import Engine, Prompt
from forerun.prompt_files import read_rows


class Sample(NamedTuple):
    """Holds one prompt of a file, and the category under which it is reported."""

    prompt: str | list[dict[str, Any]]  # plain text, or a conversation
    category: str = "all"


def built_in(name: str) -> Path:
    return Path(__file__).parent / "data" / f"{name}.jsonl"


def tokenized(engine: Engine, sample: Sample) -> Prompt:
    if isinstance(sample.prompt, str):
        return engine.inputs.prompt(sample.prompt)
    return engine.chat_inputs.prompt(Conversation(sample.prompt))


def read_prompts(path: Path) -> list[Sample]:
    samples = [_sample(*row) for row in read_rows(path)]
    if not samples:
        raise ValueError(f"{path} has no prompts")
    return samples


def _sample(place: str, row: Any, fault: str) -> Sample:
    if fault:
        raise ValueError(fault)
    if isinstance(row, str) and row:
        return Sample(row)
    if isinstance(row, dict):
        fields = dict(row)
        category = str(fields.get("category") or "all")
        if isinstance(turns := fields.get("turns"), list) and turns:  # as Spec-Bench and MT-Bench
            fields.setdefault("messages", [{"role": "user", "content": turns[0]}])
        for key, kind in (("messages", list), ("prompt", str)):
            if isinstance(fields.get(key), kind) and fields[key]:
                return Sample(fields[key], category)
    raise ValueError(f'{place} must be a string, or an object with a "prompt" or "messages"')
