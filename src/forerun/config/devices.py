"""Reads vLLM's settings for which kernels run each op."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import EnumType, StrEnum
from typing import Any, NamedTuple

ENTRY_POINT_GROUP = "forerun.devices"
OP_NAMES = (
    "Embedding", "RMSNorm", "Linear", "RotaryEmbedding", "Attention", "SiluAndMul", "GeluAndMul",
    "Elementwise",
)  # fmt: skip
ALL_OPS = frozenset(OP_NAMES)
# These keys say how vLLM compiles and captures graphs, and change nothing here.
IGNORED_KEYS = re.compile(
    r"level|mode|backend|cache_dir|splitting_ops|pass_config|dynamic_shapes_config"
    r"|\w*cuda_?graph\w*|compile_\w+|\w*inductor\w*"
)
# These keys of vLLM's attention_config tune kernels that are not used here.
IGNORED_ATTENTION_KEYS = re.compile(r"(flash|flex)_attn_\w+|\w*(flashinfer|trtllm)\w*")


def installed_plugins() -> dict[str, Any]:
    """Returns the entry points of the installed plug-ins, by name in lower case."""
    from importlib.metadata import entry_points

    return {point.name.lower(): point for point in entry_points(group=ENTRY_POINT_GROUP)}


class _WithPlugins(EnumType):
    def __getitem__(cls, name: str) -> Any:
        """Returns the member with this name, in any letter case. A plug-in's name stands for
        itself.
        """
        spelled = str(name).upper()
        if spelled in cls.__members__:
            return cls.__members__[spelled]
        plugins = installed_plugins()
        if spelled.lower() not in plugins:
            valid = ", ".join([*cls.__members__, *map(str.upper, plugins)])
            raise ValueError(f"the attention backend must be one of {valid}, got {name!r:.80}")
        return spelled.lower()


class AttentionBackendEnum(StrEnum, metaclass=_WithPlugins):
    """Names the kernels for attention. Each of vLLM's names stands for the nearest one."""

    CPU = "cpu"
    EAGER = "eager"
    TRITON = "triton"
    CPU_ATTN = CPU
    TRITON_ATTN = TRITON
    # The rest are fused kernels from libraries, and the nearest is the device's own tuned one.
    FLASH_ATTN = "flash_attn"
    FLASHINFER = FLASH_ATTN
    FLEX_ATTENTION = FLASH_ATTN
    ROCM_AITER_FA = FLASH_ATTN
    ROCM_ATTN = FLASH_ATTN
    TORCH_SDPA = FLASH_ATTN
    XFORMERS = FLASH_ATTN


@dataclass
class AttentionConfig:
    """Chooses the kernels for attention, as vLLM's class of this name does."""

    backend: str | None = None

    def __post_init__(self) -> None:
        if self.backend is not None:
            self.backend = AttentionBackendEnum[self.backend]


@dataclass
class CompilationConfig:
    """Chooses the ops that run on tuned kernels, and ignores vLLM's keys for compiling."""

    custom_ops: Sequence[str] | str

    def __init__(self, custom_ops: Sequence[str] | str = (), **vllm_keys: Any) -> None:
        if unknown := [key for key in vllm_keys if not IGNORED_KEYS.fullmatch(key)]:
            raise ValueError(f"compilation_config does not support the key {unknown[0]!r}")
        _read_custom_ops(custom_ops)
        self.custom_ops = custom_ops


def _read_custom_ops(entries: object) -> frozenset[str]:
    entries = [entries] if isinstance(entries, str) else entries
    if not isinstance(entries, Sequence) or not all(isinstance(each, str) for each in entries):
        raise ValueError(f"custom_ops must be a list of names, got {entries!r:.80}")
    names = {name.lower(): name for name in OP_NAMES}
    bases: set[str] = set()
    signed: dict[str, set[str]] = {"+": set(), "-": set()}
    for word in " ".join(entries).replace(",", " ").split():
        spelled = word.lower().replace("_", "")  # vLLM also has them as rms_norm.
        if spelled in ("all", "none"):
            bases.add(spelled)
        elif word[0] in signed and spelled[1:] in names:
            signed[word[0]].add(names[spelled[1:]])
        else:
            raise ValueError(
                f"each of custom_ops must be all, none, or + or - before one of "
                f"{', '.join(OP_NAMES)}, got {word!r:.80}"
            )
    if len(bases) > 1 or signed["+"] & signed["-"]:
        raise ValueError(f"custom_ops contradicts itself: {' '.join(entries)}")
    starts_full = "all" in bases or not (bases or signed["+"])
    return frozenset(((ALL_OPS if starts_full else set()) | signed["+"]) - signed["-"])


class KernelChoice(NamedTuple):
    """Says which ops run on tuned kernels, and which backend runs attention, if one is named."""

    tuned_ops: frozenset[str] = ALL_OPS
    attention: str | None = None


def kernel_choice(
    compilation_config: object, attention_config: object, attention_backend: str | None
) -> KernelChoice:
    ops = tuned_ops(compilation_config)
    names = [_configured_attention(attention_config), attention_backend]
    chosen = {str(AttentionBackendEnum[name]) for name in names if name is not None}
    if len(chosen) > 1:
        raise ValueError("attention_backend and attention_config name different backends")
    attention = chosen.pop() if chosen else None
    if attention == AttentionBackendEnum.FLASH_ATTN:
        return KernelChoice(ops | {"Attention"})
    return KernelChoice(ops, attention)


def tuned_ops(config: object) -> frozenset[str]:
    """Reads the tuned ops from `compilation_config`, which vLLM also takes as a level."""
    if config is None or isinstance(config, int):
        return ALL_OPS
    if isinstance(config, Mapping):
        config = CompilationConfig(**config)
    if not isinstance(config, CompilationConfig):
        raise ValueError(
            f"compilation_config must be a CompilationConfig or a dict, got {config!r:.80}"
        )
    return _read_custom_ops(config.custom_ops)


def _configured_attention(config: object) -> str | None:
    if config is None:
        return None
    if isinstance(config, AttentionConfig):
        return config.backend
    if not isinstance(config, Mapping):
        raise ValueError(
            f"attention_config must be an AttentionConfig or a dict, got {config!r:.80}"
        )
    for key in config:
        if key != "backend" and not IGNORED_ATTENTION_KEYS.fullmatch(str(key)):
            raise ValueError(f"attention_config takes only a backend, not the key {key!r}")
    return config.get("backend")
