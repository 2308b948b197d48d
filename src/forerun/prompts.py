"""Defines the typed forms of the dicts that stand for a prompt."""

from typing import NotRequired, TypedDict


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    prompt: NotRequired[str]  # Results repeat it, and it is not tokenized.
    cache_salt: NotRequired[str]
