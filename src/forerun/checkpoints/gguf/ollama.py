"""Translates the files of Ollama's own converter into those of llama.cpp's.

The two differ in some names, and Ollama's leaves out values that its engine supplied. The rest of
Forerun sees only llama.cpp's form. Ollama lists the differences in its folder llama/compat.
"""

import base64
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from forerun.checkpoints.gguf.header import Header, Tensor
from forerun.settings import ModelConfig

ARCHITECTURE, PRE = "general.architecture", "tokenizer.ggml.pre"
# Only Ollama writes these keys, and only it keeps encoders and `mtp.` tensors in the model's file.
MARKS = (
    r"general\.parameter_count|tokenizer\.ggml\.(eos_token_ids|add_(padding|unknown)_token)"
    r"|\w+\.(vision|audio|mm)\..+|(v|a|mm|mtp)\..+"
)
ENCODER_TENSORS = re.compile(r"(v|a|mm|model\.vision_tower)\.")
GEMMA_SCALED_CONTEXT = 131072  # Every Gemma 3 with this context has linear scaling by 8.
LLAMA3_END_OF_TURN = 128009
GEMMA3_TEMPLATE = """{{- bos_token }}
{%- set has_system = messages[0].role == 'system' %}
{%- for message in (messages[1:] if has_system else messages) %}
{{- '<start_of_turn>' + ('model' if message.role == 'assistant' else message.role) + '\\n' }}
{{- messages[0].content + '\\n\\n' if has_system and loop.first else '' }}
{{- message.content | trim + '<end_of_turn>\\n' }}
{%- endfor %}
{{- '<start_of_turn>model\\n' if add_generation_prompt else '' }}"""


class Dialect(NamedTuple):
    """Lists how some of Ollama's files differ from llama.cpp's.

    A key that does not begin with `tokenizer.` is one of the architecture's own. Tensors go by
    patterns of their names.
    """

    architectures: str  # a pattern
    applies: Callable[[Header], bool] = lambda _: True
    usual_architecture: str | None = None
    keys: Mapping[str, str | None] = {}  # llama.cpp's name for each, or None if it means nothing
    values: Mapping[str, Callable[[Any], Any]] = {}  # Each gives the usual value for a stored one.
    defaults: Mapping[str, Any] = {}
    widths: Mapping[str, str] = {}  # Each key's true value is the number of a tensor's columns.
    tensors: Mapping[str, str | None] = {}  # llama.cpp's name for each, or None if it has no use
    refused: str | None = None  # tensors that have a usual name and another layout


def _own(file: Header) -> ModelConfig:
    return file.metadata.prefixed(f"{file.metadata.get(ARCHITECTURE)}.")


def _has(pattern: str) -> Callable[[Header], bool]:
    """Returns a test of whether a file has a key or a tensor of such a name."""
    matches = re.compile(pattern).fullmatch
    return lambda file: any(map(matches, [*file.metadata.values, *file.tensors]))


def _is_gemma3(file: Header) -> bool:
    usual = "rope.freq_base", "attention.layer_norm_rms_epsilon"
    is_marked = _has(rf"{MARKS}|gemma3\.rope\.(global|local)\.freq_base")(file)
    return is_marked or any(_own(file).get(key) is None for key in usual)


def _is_scaled_gemma3(file: Header) -> bool:
    own = _own(file)
    is_long = own.size("context_length", 1) >= GEMMA_SCALED_CONTEXT
    return is_long and own.get("rope.scale_linear") is None and _is_gemma3(file)


def _is_googles_gemma3(file: Header) -> bool:
    """Tells Google's models by their window from others of this architecture, as Ollama does."""
    context = _own(file).size("context_length", 1)
    has_window = _own(file).size("attention.sliding_window", context, least=0) < context
    return has_window and _is_gemma3(file)


def _is_llama3(file: Header) -> bool:
    tokens = file.metadata.get("tokenizer.ggml.tokens")
    return isinstance(tokens, list) and tokens[LLAMA3_END_OF_TURN:][:1] == ["<|eot_id|>"]


def _instead_of(stored: str, usual: str) -> Callable[[Any], Any]:
    return lambda value: usual if value == stored else value


def _from_base64(value: Any) -> Any:
    is_text = isinstance(value, list) and value and isinstance(value[0], str)
    return list(base64.b64decode("".join(value))) if is_text else value


DIALECTS = [
    Dialect(
        ".*",
        keys={
            "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
            "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
            "rope.scaling.extrapolation_factor": "rope.scaling.yarn_ext_factor",
            "rope.global.freq_base": "rope.freq_base",
            "rope.local.freq_base": "rope.freq_base_swa",
            "rope.mrope_section": "rope.dimension_sections",
            "mrope_sections": "rope.dimension_sections",
            "attention.head_dim": "attention.key_length",
            "norm_top_k_prob": "expert_weights_norm",
            "source_quantization": None,
            "source_fp8_tensors": None,
        },
    ),
    Dialect("bert", values={"tokenizer.ggml.precompiled_charsmap": _from_base64}),
    # The count is the width over the heads, even where a head has another size.
    Dialect("llama", _has(r"llama\.attention\.head_dim"), keys={"rope.dimension_count": None}),
    Dialect(
        "llama",
        _is_llama3,
        values={PRE: _instead_of("default", "llama-bpe")},
        defaults={PRE: "llama-bpe"},
    ),
    Dialect(
        "phi3",  # A model without LongRoPE has its two tensors all the same, with nothing in them.
        lambda file: any(not tensor.size for tensor in file.tensors.values()),
        tensors={r"rope_factors_(long|short)\.weight": None},
    ),
    Dialect(
        "gemma3",
        _is_gemma3,
        defaults={
            "attention.layer_norm_rms_epsilon": 1e-6,
            "rope.freq_base": 1e6,
            "tokenizer.ggml.add_space_prefix": False,
            "tokenizer.chat_template": GEMMA3_TEMPLATE,
        },
    ),
    Dialect("gemma3", _is_scaled_gemma3, defaults={"rope.scaling.factor": 8.0}),
    # Google's checkpoints have no cap: theirs is left over from Gemma 2.
    Dialect("gemma3", _is_googles_gemma3, keys={"final_logit_softcapping": None}),
    Dialect(
        "gemma4",
        keys={"attention.global_head_count_kv": None},  # The tensors' shapes hold it too.
        values={"tokenizer.ggml.model": _instead_of("llama", "gemma4")},
        widths={"expert_feed_forward_length": r"ffn_down_exps\.weight"},
        tensors={r"ffn_gate_inp\.per_expert_scale": "ffn_down_exps.scale"},
    ),
    Dialect("gemma4", _has(r"rope_freqs\.weight"), keys={"rope.partial_rotary_factor": None}),
    Dialect(
        "qwen35(moe)?",
        values={"feed_forward_length": lambda width: width or None},
        tensors={"ssm_dt": "ssm_dt.bias", r"mtp\..+": None},
    ),
    Dialect(
        "gptoss",
        usual_architecture="gpt-oss",
        values={PRE: lambda _: "gpt-4o"},
        defaults={PRE: "gpt-4o", "rope.scaling.type": "yarn"},
        widths={"expert_feed_forward_length": r"ffn_down_exps\.weight"},
        tensors={
            r"attn_out\.(weight|bias)": r"attn_output.\1",
            "attn_sinks": "attn_sinks.weight",
            r"ffn_norm\.weight": "post_attention_norm.weight",
        },
        refused=r"ffn_gate_up_exps\..+",  # In the first files, the rows of the two take turns.
    ),
    Dialect(
        "lfm2",
        _has(r"output_norm\.weight"),
        values={PRE: lambda _: "lfm2"},
        widths={"feed_forward_length": r"ffn_down\.weight"},
        tensors={r"output_norm\.weight": "token_embd_norm.weight"},
    ),
    Dialect("nemotron_h_omni", _has(r".+_exps\.weight"), usual_architecture="nemotron_h_moe"),
    Dialect("nemotron_h_omni", usual_architecture="nemotron_h"),
    Dialect(
        "nemotron_h(_moe)?",
        widths={"moe_latent_size": r"ffn_latent_out\.weight"},
        tensors={
            r"ffn_latent_in\.(.+)": r"ffn_latent_down.\1",
            r"ffn_latent_out\.(.+)": r"ffn_latent_up.\1",
            r"mtp\..+": None,
        },
    ),
]


def translated(file: Header) -> Header:
    """Returns a model's header in llama.cpp's form. If Ollama wrote it, its errors will say so."""
    source = f"{file.metadata.source} (in Ollama's layout)"
    usual = file._replace(metadata=ModelConfig(file.metadata.values, source))
    for dialect in DIALECTS:
        architecture = str(usual.metadata.get(ARCHITECTURE))
        if re.fullmatch(dialect.architectures, architecture) and dialect.applies(file):
            usual = usual._replace(
                metadata=_usual_metadata(dialect, usual), tensors=_usual_tensors(dialect, usual)
            )
    is_same = usual.metadata.values == file.metadata.values and usual.tensors == file.tensors
    return file if is_same and not _has(MARKS)(file) else usual


def _usual_metadata(dialect: Dialect, file: Header) -> ModelConfig:
    prefix, values = _own(file).prefix, dict(file.metadata.values)

    def whole(key: str) -> str:
        return key if key.startswith("tokenizer.") else prefix + key

    for key, usual_key in dialect.keys.items():
        if (value := values.pop(whole(key), None)) is not None and usual_key:
            values.setdefault(whole(usual_key), value)
    for key, repair in dialect.values.items():
        if whole(key) in values:
            try:
                values[whole(key)] = repair(values[whole(key)])
            except ValueError as error:
                raise file.metadata.error(f"{whole(key)} is damaged: {error}") from None
    for key, value in dialect.defaults.items():
        values.setdefault(whole(key), value)
    for key, pattern in dialect.widths.items():
        if name := _first_like(pattern, file):
            values[whole(key)] = file.tensors[name].shape[-1]
    if name := dialect.usual_architecture:
        values = {re.sub(f"^{re.escape(prefix)}", f"{name}.", k): v for k, v in values.items()}
        values[ARCHITECTURE] = name
    return ModelConfig(values, file.metadata.source)


def _usual_tensors(dialect: Dialect, file: Header) -> dict[str, Tensor]:
    if dialect.refused and (name := _first_like(dialect.refused, file)):
        raise file.metadata.error(
            f"the tensor {name:.80} is from an early Ollama, and is not supported; "
            "pull the model again"
        )
    tensors = dict(file.tensors)
    for name in file.tensors:
        layer, part = _layer_and_part(name)
        for pattern, usual in dialect.tensors.items():
            if match := re.fullmatch(pattern, part):
                if usual is None:
                    del tensors[name]
                elif (usual_name := layer + match.expand(usual)) not in tensors:
                    tensors[usual_name] = tensors.pop(name)
    return tensors


def _first_like(pattern: str, file: Header) -> str | None:
    names = (name for name in file.tensors if re.fullmatch(pattern, _layer_and_part(name)[1]))
    return next(names, None)


def _layer_and_part(name: str) -> tuple[str, str]:
    part = re.sub(r"^blk\.\d+\.", "", name)
    return name.removesuffix(part), part
