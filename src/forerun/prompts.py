"""Defines the typed forms of the dicts that stand for a prompt, and of the adapter for one."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from forerun.errors import ParameterError


class TextPrompt(TypedDict):
    prompt: str
    multi_modal_data: NotRequired[dict[str, Any]]
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    prompt: NotRequired[str]  # Results repeat it, and it is not tokenized.
    multi_modal_data: NotRequired[dict[str, Any]]
    cache_salt: NotRequired[str]


@dataclass(frozen=True)
class LoRARequest:
    """Names a LoRA adapter. Its content identifies it, so its name and id are only labels."""

    lora_name: str
    lora_int_id: int
    lora_path: str | Path  # PEFT's folder, a GGUF file or a hub id
    base_model_name: str | None = None  # vLLM has it, as a further label.

    def __post_init__(self) -> None:
        if not isinstance(self.lora_path, str | Path) or not str(self.lora_path).strip():
            raise ParameterError(
                f"lora_path must be a path or a hub id, got {self.lora_path!r:.80}"
            )
