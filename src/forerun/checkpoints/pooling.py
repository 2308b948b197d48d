"""Reads whether and how a checkpoint pools, from sentence-transformers' files or from GGUF."""

from pathlib import Path

from forerun.capabilities import IF_IT_FITS, Capability, Dense, Pooling
from forerun.checkpoints.gguf.checkpoint import GgufCheckpoint
from forerun.checkpoints.gguf.config import RANKING
from forerun.checkpoints.sentence_files import (
    MODEL_FILE,
    MODULES_FILE,
    TEXT_FILES,
    SentenceFiles,
    scores_by_tokens,
)
from forerun.checkpoints.source import Checkpoint
from forerun.model_config import ModelConfig

POOLING_FILES = (
    MODULES_FILE,
    *TEXT_FILES,
    MODEL_FILE,
    "1_Pooling/config.json",
    "*_Dense/*.json",
    "1_LogitScore/config.json",
)
GGUF_MODES = {1: "mean", 2: "cls", 3: "lasttoken"}  # by pooling_type
MOST_LABELS = 1 << 16


def read_pooling(checkpoint: Checkpoint, is_encoder: bool, is_forced: bool) -> Pooling | None:
    """Returns None for a model that generates. Where the files do not say how to pool, an encoder
    follows sentence-transformers' default, and a decoder vLLM's.
    """
    config, folder = checkpoint.config, checkpoint.path
    named = config.architectures
    if any(name.endswith("ForSequenceClassification") for name in named):
        # Gemma's classifier reads the last token, even where that sees both ways.
        reads_first = is_encoder and not config.get("use_bidirectional_attention")
        return _classifying(config, folder, reads_first)
    usual = Pooling(Capability.EMBED, "mean" if is_encoder else "lasttoken", not is_encoder)
    if isinstance(checkpoint, GgufCheckpoint):
        own = checkpoint.metadata.prefixed(f"{checkpoint.metadata.get('general.architecture')}.")
        if own.get("pooling_type") == RANKING and not is_encoder:  # Its rows are for yes and no.
            scoring = Pooling(Capability.SCORE, "lasttoken", True, labels=1, activation="sigmoid")
            return scoring._replace(message_format="flat", verdicts=(0, 1), head_rows=2)
        mode = GGUF_MODES.get(own.choice("pooling_type", [0, *GGUF_MODES], 0))
        # Only Ollama's files say whether to normalize. llama.cpp's server always does.
        normalizes = own.flag("normalize_embeddings", True)
        usual = usual._replace(mode=mode or usual.mode, normalizes=normalizes)
        if own.prefix == "gemma-embedding.":
            usual = usual._replace(dense=_dense_in(checkpoint))
        return usual if mode or is_encoder or is_forced else None
    if scores_by_tokens(folder):
        return _classifying(config, folder, False, SentenceFiles(folder).verdicts())
    if (folder / MODULES_FILE).is_file():
        return _embedding(SentenceFiles(folder))
    has_no_head = bool(named) and all(name.endswith("Model") for name in named)
    return usual if is_encoder or is_forced or has_no_head else None


def label_count(config: ModelConfig) -> int:
    return len(config.section("id2label").values) or config.size("num_labels", 2, MOST_LABELS)


def _dense_in(file: GgufCheckpoint) -> tuple[Dense, ...]:
    """Returns EmbeddingGemma's dense layers, which llama.cpp's converter drops unless asked."""
    if not file.config.flag("has_dense_layers", True):
        return ()
    rows = {name: file.rows_of(f"{name}.weight") for name in ("dense_2", "dense_3")}
    if missing := [name for name, count in rows.items() if not count]:
        raise file.metadata.error(
            f"it lacks EmbeddingGemma's dense layers ({', '.join(missing)}), so its vectors would "
            "not be the original model's. Use that model, or convert it again with llama.cpp's "
            "--sentence-transformers-dense-modules. If it has no such layers, or you want the "
            "vectors that llama.cpp gives, set has_dense_layers to false in hf_overrides."
        )
    return tuple(Dense(name, count) for name, count in rows.items())


def _embedding(files: SentenceFiles) -> Pooling:
    modules = ["Transformer", "Pooling", *["Dense"] * files.kinds.count("Dense")]
    files.require_modules(modules, [*modules, "Normalize"])
    mode = files.pooling_mode()
    return Pooling(
        Capability.EMBED,
        mode,
        "Normalize" in files.kinds,
        truncate_dim=files.model.size("truncate_dim", 0, least=0),
        dense=files.dense_layers(mode),
        **files.input_fields("feature-extraction"),
    )


def _classifying(
    config: ModelConfig, path: Path, reads_first: bool, verdicts: tuple[int, ...] = ()
) -> Pooling:
    """Reads a classifier. One with a single label is a reranker too."""
    labels = 1 if verdicts else label_count(config)
    named = config.section("sentence_transformers").get("activation_fn")
    named = named or config.get("sbert_ce_default_activation_function")
    fields = {}
    if path.is_dir():
        files = SentenceFiles(path)
        named = files.model.get("activation_fn", named)
        fields = files.input_fields("text-generation" if verdicts else "sequence-classification")
        if not files.kinds:  # The library then takes any chat template that the tokenizer has.
            fields["message_format"] = IF_IT_FITS
        elif files.model.get("model_type") == "CrossEncoder" and not verdicts:
            files.require_modules(["Transformer"])
    usual = "softmax" if labels > 1 else "sigmoid"
    activation = str(named or usual).rpartition(".")[2].lower()
    if activation not in (usual, "sigmoid", "identity"):
        raise config.error(f"the score's activation {named!r:.80} is not supported")
    by_problem = {
        "regression": "identity",
        "multi_label_classification": "sigmoid",
        "single_label_classification": usual,
        "": activation,
    }
    return Pooling(
        Capability.SCORE if labels == 1 else Capability.CLASSIFY,
        "cls" if reads_first else "lasttoken",
        activation == "sigmoid",
        labels=labels,
        activation=by_problem[config.choice("problem_type", by_problem, "")],
        verdicts=verdicts,
        **fields,
    )
