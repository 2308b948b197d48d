"""Translates the files of Ollama's own converter into those of llama.cpp's.

The two differ in some names, and Ollama's leaves out values that its engine supplied. The rest of
Forerun sees only llama.cpp's form. Ollama lists the differences in its folder llama/compat.
"""

import re

from forerun.checkpoints.gguf.header import Header, Tensor
from forerun.model_config import ModelConfig
from forerun.models import FAMILIES
from forerun.models.gguf import ARCHITECTURE, OLLAMA_MARKS, Dialect, has, own_keys

ENCODER_TENSORS = re.compile(r"(v|a|mm|model\.vision_tower)\.")
PROJECTOR_NAMES = {
    "v.pos_embed.": "v.position_embd.",
    "v.patch_embed.": "v.patch_embd.",
    "v.merger.norm.": "v.post_ln.",
    "v.merger.linear_fc1.": "mm.0.",
    "v.merger.linear_fc2.": "mm.2.",
    ".mlp.linear_fc1.": ".ffn_up.",
    ".mlp.linear_fc2.": ".ffn_down.",
    ".norm1.": ".ln1.",
    ".norm2.": ".ln2.",
}
PIXEL_LIMITS = {"shortest_edge": "image_min_pixels", "longest_edge": "image_max_pixels"}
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
    *(dialect for family in FAMILIES for dialect in family.in_ollama),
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
    return file if is_same and not has(OLLAMA_MARKS)(file) else usual


def projector_in(file: Header) -> Header:
    """Returns the image encoder that lies in a model's own file, as a projector's header."""
    own = own_keys(file)
    prefix = f"{own.prefix}vision."
    values = {
        f"clip.vision.{key.removeprefix(prefix)}": value
        for key, value in file.metadata.values.items()
        if key.startswith(prefix)
    }
    values |= {ARCHITECTURE: "clip", "clip.vision.projection_dim": own.get("embedding_length")}
    for theirs, usual in PIXEL_LIMITS.items():
        values.setdefault(f"clip.vision.{usual}", own.get(f"vision.{theirs}"))
    tensors, names = {}, PROJECTOR_NAMES | _merger_names(own)
    for name, tensor in file.tensors.items():
        for theirs, usual in names.items():
            name = name.replace(theirs, usual)
        if name.startswith(("v.", "mm.")) and name != "v.clamp_data":  # That repeats other tensors.
            tensors[name] = tensor
    return Header(file.files, ModelConfig(values, file.metadata.source), tensors)


def _merger_names(own: ModelConfig) -> dict[str, str]:
    """Ollama counts Qwen3-VL's further mergers from 0, and llama.cpp names each by its block."""
    blocks = own.get("vision.deepstack_visual_indexes")
    return {
        f"v.deepstack_merger.{number}.{theirs}": f"v.deepstack.{block}.{usual}"
        for number, block in enumerate(blocks if isinstance(blocks, list) else ())
        for theirs, usual in (("linear_fc", "fc"), ("norm", "norm"))
    }


def _usual_metadata(dialect: Dialect, file: Header) -> ModelConfig:
    prefix, values = own_keys(file).prefix, dict(file.metadata.values)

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
