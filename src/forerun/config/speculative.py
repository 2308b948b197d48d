"""Checks `speculative_config` once. docs/speculation.md describes the keys."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from forerun.config import checks
from forerun.errors import check_flag, check_float, check_int

METHOD_ALIASES = {
    "promptlookup": "ngram",
    "prompt_lookup": "ngram",
    "[ngram]": "ngram",
    "arctic": "mlp_speculator",
    "dspark": "dflash",
    "qwen3_5_mtp": "mtp",
    "qwen3_next_mtp": "mtp",
    "nemotron_h_mtp": "mtp",
}
# These keys of vLLM's change nothing here.
IGNORED_KEYS = (
    "draft_tensor_parallel_size",
    "enforce_eager",
    "disable_padded_drafter_batch",
    "disable_by_batch_size",
)
LONGEST_DRAFT = 255


@dataclass
class SpeculativeConfig:
    method: str = "auto"
    proposer: Any = None
    num_speculative_tokens: int | None = None
    adaptive: bool = True
    prompt_lookup_min: int | None = None
    prompt_lookup_max: int | None = None
    suffix_decoding_max_tree_depth: int = 24
    suffix_decoding_max_cached_requests: int = 10_000
    suffix_decoding_max_spec_factor: float = 4.0
    suffix_decoding_min_token_prob: float = 0.02
    ngram_size: int = 3
    window_size: int = 3
    model: str | None = None
    revision: str | None = None
    quantization: str | None = "q8_0"
    enable_suffix_decoding: bool = False
    skip_model_check: bool = False
    given: frozenset[str] = frozenset()  # the keys that the user set

    @classmethod
    def of(cls, settings: object) -> "SpeculativeConfig | None":
        """Returns the checked settings, or None if there is to be no speculation. A key that is
        None takes its default.
        """
        if settings is None:
            return None
        if not isinstance(settings, Mapping):
            raise ValueError(f"speculative_config must be a dict, got {settings!r:.80}")
        chosen = {k: v for k, v in settings.items() if v is not None and k not in IGNORED_KEYS}
        known = [field.name for field in fields(cls) if field.name != "given"]
        for key in chosen:
            if key not in known:
                raise ValueError(
                    f"speculative_config has no key {key!r}; its keys are {', '.join(known)}"
                )
        if chosen.get("model") in ("ngram", "[ngram]"):  # as older vLLM scripts say it
            chosen.setdefault("method", chosen.pop("model"))
        by_model = "draft_model" if "model" in chosen else "auto"
        implied = "custom" if "proposer" in chosen else by_model
        method = str(chosen.pop("method", implied)).lower()
        if method == "none":
            return None
        return cls(METHOD_ALIASES.get(method, method), **chosen, given=frozenset(chosen))

    def __post_init__(self) -> None:
        ranges = {
            "num_speculative_tokens": (1, LONGEST_DRAFT),
            "prompt_lookup_min": (1, self.prompt_lookup_max),
            "prompt_lookup_max": (1, 1024),
            "suffix_decoding_max_tree_depth": (1, 1024),
            "suffix_decoding_max_cached_requests": (0, None),
            "ngram_size": (2, 64),
            "window_size": (1, 64),
        }
        for name, (least, most) in reversed(ranges.items()):  # A bound before what it bounds.
            if getattr(self, name) is not None:
                setattr(self, name, check_int(name, getattr(self, name), least, most))
        for name, largest in (("max_spec_factor", 1e6), ("min_token_prob", 1)):
            key = f"suffix_decoding_{name}"
            setattr(self, key, check_float(key, getattr(self, key), 0, largest))
        for name in ("adaptive", "enable_suffix_decoding", "skip_model_check"):
            setattr(self, name, check_flag(name, getattr(self, name)))
        self.quantization = checks.quantization("quantization", self.quantization)
        if self.model is not None:
            if not isinstance(self.model, str | os.PathLike):
                raise ValueError(f"the draft model must be a folder or hub id, got {self.model!r}")
            self.model = os.fspath(self.model)
        if self.proposer is not None and (
            isinstance(self.proposer, type) or not callable(getattr(self.proposer, "propose", None))
        ):
            raise ValueError(
                f"proposer must be an object with a `propose` method, got {self.proposer!r:.80}"
            )
