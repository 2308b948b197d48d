"""Tells roughly what a model is from the first bytes of its files, quickly enough for a list."""

from pathlib import Path
from typing import NamedTuple

from forerun.capabilities import Capability
from forerun.checkpoints.adapter import adapter_weights
from forerun.checkpoints.folder import ConfigOnly
from forerun.checkpoints.gguf.header import leading_keys
from forerun.checkpoints.pooling import label_count
from forerun.checkpoints.sentence_files import scores_by_tokens
from forerun.models import FAMILIES, GGUF_ARCHITECTURES, family_of

RANK_POOLING = 4  # llama.cpp's number for a reranker
Q2_0_FILE = 41  # its number for a kind of file that the `gguf` package does not know


class Outline(NamedTuple):
    """Holds what lists show of a model. Only loading it tells for sure."""

    format: str = ""
    family: str = ""
    capability: Capability | None = None
    parameters: str = ""  # such as 1.7B
    quantization: str = ""
    fault: str = ""  # why it will not run


def outline_of(path: Path) -> Outline:
    try:
        return _of_gguf(path) if path.is_file() else _of_folder(path)
    except (OSError, ValueError):
        return Outline(fault="is not a model that Forerun runs")


def _of_classifier(labels: int) -> Capability:
    return Capability.SCORE if labels == 1 else Capability.CLASSIFY


def _of_gguf(path: Path) -> Outline:
    from gguf.constants import LlamaFileType  # It is slow to import.

    keys = leading_keys(path)
    family = str(keys.get("general.architecture"))
    pooling = keys.get(f"{family}.pooling_type")
    is_encoder = family in GGUF_ARCHITECTURES and GGUF_ARCHITECTURES[family].is_encoder
    capability = Capability.EMBED if pooling or is_encoder else Capability.GENERATE
    labels = keys.get(f"{family}.classifier.output_labels")
    if is_encoder and isinstance(labels, list):
        capability = _of_classifier(len(labels))
    elif pooling == RANK_POOLING:
        capability = Capability.SCORE
    kind = (each.name for each in LlamaFileType if each == keys.get("general.file_type"))
    unknown = "MOSTLY_Q2_0" if keys.get("general.file_type") == Q2_0_FILE else ""
    quantization = next(kind, unknown).partition("_")[2]
    renamed = (d.architectures for f in FAMILIES for d in f.in_ollama if d.usual_architecture)
    fault = "" if family in (*GGUF_ARCHITECTURES, *renamed) else f"{family:.40} is not supported"
    size = str(keys.get("general.size_label", ""))
    return Outline("gguf", family, capability, size, quantization, fault)


def _of_folder(path: Path) -> Outline:
    if adapter_weights(path):
        return Outline("safetensors")
    config = ConfigOnly(path).config
    family_of(config)
    family, classes = str(config.get("model_type")), str(config.get("architectures"))
    is_encoder = "bert" in family or config.get("use_bidirectional_attention") is True
    capability = Capability.GENERATE
    if "SequenceClassification" in classes:
        capability = _of_classifier(label_count(config))
    elif scores_by_tokens(path):
        capability = Capability.SCORE
    elif is_encoder or (path / "modules.json").is_file():
        capability = Capability.EMBED
    return Outline("safetensors", family, capability)
