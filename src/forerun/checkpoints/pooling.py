"""Reads whether and how a checkpoint pools, from sentence-transformers' files or from GGUF."""

from pathlib import Path

from forerun.checkpoints.gguf.checkpoint import GgufCheckpoint
from forerun.checkpoints.source import Checkpoint
from forerun.errors import ModelError
from forerun.files import parse_json, read_json_object, read_text
from forerun.settings import LARGEST_SIZE, ModelConfig
from forerun.tasks import Pooling, Task

MODULES_FILE, TEXT_FILE = "modules.json", "sentence_bert_config.json"
PROMPTS_FILE = "config_sentence_transformers.json"
POOLING_FILES = (MODULES_FILE, TEXT_FILE, PROMPTS_FILE, "1_Pooling/config.json")
# Older files have a flag for each mode, whose name is "pooling_mode_" and the value here.
MODES = {
    "cls": "cls_token",
    "lasttoken": "lasttoken",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
}
GGUF_MODES = {1: "mean", 2: "cls", 3: "lasttoken"}  # by pooling_type


def read_pooling(checkpoint: Checkpoint, is_encoder: bool, is_forced: bool) -> Pooling | None:
    """Returns None for a model that generates. Where the files do not say how to pool, an encoder
    follows sentence-transformers' default, and a decoder vLLM's.
    """
    config, folder = checkpoint.config, checkpoint.path
    named = config.architectures
    if any(name.endswith("ForSequenceClassification") for name in named):
        return _scoring(config, folder, "cls" if is_encoder else "lasttoken")
    usual = Pooling(Task.EMBED, "mean" if is_encoder else "lasttoken", not is_encoder)
    if isinstance(checkpoint, GgufCheckpoint):
        own = checkpoint.metadata.prefixed(f"{checkpoint.metadata.get('general.architecture')}.")
        mode = GGUF_MODES.get(own.choice("pooling_type", [0, *GGUF_MODES], 0))
        # The file does not say whether to normalize, and llama.cpp's server does.
        usual = usual._replace(mode=mode or usual.mode, normalizes=True)
        return usual if mode or is_encoder or is_forced else None
    if (folder / MODULES_FILE).is_file():
        return _from_modules(folder)
    has_no_head = bool(named) and all(name.endswith("Model") for name in named)
    return usual if is_encoder or is_forced or has_no_head else None


def _settings(path: Path) -> ModelConfig:
    return ModelConfig(read_json_object(path, optional=True), str(path))


def _max_length(folder: Path) -> int | None:
    if not folder.is_dir():
        return None
    stated = _settings(folder / "tokenizer_config.json").get("model_max_length")
    usual = stated if isinstance(stated, int) and 0 < stated < LARGEST_SIZE else LARGEST_SIZE
    return _settings(folder / TEXT_FILE).size("max_seq_length", usual)


def _scoring(config: ModelConfig, folder: Path, mode: str) -> Pooling:
    labels = len(config.section("id2label").values) or config.size("num_labels", 2)
    if labels != 1:
        raise config.error(f"it is a classifier with {labels} labels, and a reranker has one")
    named = (
        (folder.is_dir() and _settings(folder / PROMPTS_FILE).get("activation_fn"))
        or config.section("sentence_transformers").get("activation_fn")
        or config.get("sbert_ce_default_activation_function", "Sigmoid")
    )
    if (activation := str(named).rpartition(".")[2]) not in ("Sigmoid", "Identity"):
        raise config.error(f"the score's activation {named!r:.80} is not supported")
    return Pooling(Task.SCORE, mode, activation == "Sigmoid", _max_length(folder))


def _from_modules(folder: Path) -> Pooling:
    path = folder / MODULES_FILE
    match parse_json(read_text(path), path):
        case [{"type": str()}, {"type": str(), "path": str(place)}, *_] as modules:
            kinds = [str(each.get("type")) if isinstance(each, dict) else "" for each in modules]
            kinds = [kind.rpartition(".")[2] for kind in kinds]
        case _:
            raise ModelError(f"{path} must list a Transformer and then a Pooling")
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise ModelError(
            f"{path} lists {', '.join(kinds):.200}. Only a Transformer, a Pooling and an optional "
            "Normalize are supported."
        )
    file = folder / Path(place).name / "config.json"
    pooling = ModelConfig(read_json_object(file), str(file))
    flagged = [mode for mode, flag in MODES.items() if pooling.flag(f"pooling_mode_{flag}", False)]
    modes = pooling.get("pooling_mode", flagged or "mean")
    only = modes[0] if isinstance(modes, list) and len(modes) == 1 else modes
    prompts = _settings(folder / PROMPTS_FILE)
    prefix = prompts.section("prompts").text(prompts.text("default_prompt_name", ""), "")
    if prefix:
        pooling.choice("include_prompt", [True], True)
    return Pooling(
        Task.EMBED,
        pooling.changed(pooling_mode=only).choice("pooling_mode", MODES, None),
        "Normalize" in kinds,
        _max_length(folder),
        prefix,
        _settings(folder / TEXT_FILE).flag("do_lower_case", False),
    )
