"""Gives the fields of other servers' requests their usual names and forms."""

from collections.abc import Container
from typing import Any

SYNONYMS = {
    **dict.fromkeys(("max_completion_tokens", "max_output_tokens", "max_new_tokens"), "max_tokens"),
    **dict.fromkeys(("n_predict", "num_predict"), "max_tokens"),
    "n_cmpl": "n",
    "repeat_penalty": "repetition_penalty",
    "stop_sequences": "stop",
    "reasoning_budget_tokens": "thinking_budget_tokens",
}
STRUCTURES = {"grammar": "grammar", "json_schema": "json", "format": "json"}


def with_usual_names(given: dict[str, Any], declared: Container[str]) -> dict[str, Any]:
    """Returns the fields of a request that generates. A usual one that is set comes first, and one
    that its route has `declared` keeps its name.
    """
    fields = {name: value for name, value in given.items() if value is not None}
    if isinstance(fields.get("options"), dict):  # Ollama has its sampling there.
        options = fields.pop("options")
        fields = options | fields
    for name, usual in SYNONYMS.items():
        if name in fields and name not in declared:
            fields.setdefault(usual, fields.pop(name))
    if fields.get("format") == "json":
        fields["format"] = {"type": "object"}
    for name, kind in STRUCTURES.items():
        if (structure := fields.pop(name, "")) != "":
            if fields.get("structured_outputs"):
                raise ValueError(f"{name} cannot be set beside another grammar or schema")
            fields["structured_outputs"] = {kind: structure}
    return fields
