"""Reads the files that sentence-transformers saves beside a model, and refuses what is left."""

from pathlib import Path
from typing import Any

from forerun.capabilities import Dense
from forerun.errors import ModelError
from forerun.files import parse_json, read_json_object, read_text
from forerun.model_config import ANY_KEY, LARGEST_SIZE, Keys, ModelConfig

MODULES_FILE, MODEL_FILE = "modules.json", "config_sentence_transformers.json"
# The Transformer module's settings are in the first of these that exists.
TEXT_FILES = tuple(f"sentence_{name}_config.json" for name in ("bert", "roberta", "xlm-roberta"))
CHECKED_VERSION = 6, 3  # whose source the lists of keys come from
# Older files have a flag for each mode, whose name is "pooling_mode_" and the value here.
MODES = {
    "cls": "cls_token",
    "lasttoken": "lasttoken",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
}
MODEL_KEYS = Keys(
    read="model_type prompts default_prompt_name truncate_dim activation_fn __version__",
    harmless="similarity_fn_name keep_in_fp32_modules requirements",
)
LOADER_ARGUMENTS = (
    "model_args model_kwargs tokenizer_args processor_kwargs config_args config_kwargs"
)
TEXT_KEYS = Keys(
    read=f"""max_seq_length do_lower_case transformer_task modality_config module_output_name
    processing_kwargs {LOADER_ARGUMENTS}""",
    # The two lengths are for encode_query and encode_document, which have no counterpart here.
    harmless="unpad_inputs backend query_length document_length",
    unsupported="query_expansion tokenizer_name_or_path",
)
LOADER_KEYS = Keys(harmless="trust_remote_code attn_implementation dtype torch_dtype padding_side")
PROCESSING_KEYS = Keys(read="common text chat_template", harmless="image audio video")
TOKENIZER_KEYS = Keys(
    read="max_length",
    harmless="padding padding_side pad_to_multiple_of return_tensors",
    only={"truncation": [True, False, "longest_first"], "add_special_tokens": [True]},
)
# Any other key is a variable of the template.
TEMPLATE_KEYS = Keys(
    only={"restore_suffix": [True]},
    unsupported="max_length truncation continue_final_message tools documents",
)
POOLING_KEYS = Keys(
    read="pooling_mode include_prompt " + " ".join(f"pooling_mode_{m}" for m in MODES.values()),
    harmless="embedding_dimension word_embedding_dimension",
)
NORMALIZE_KEYS = Keys(
    only={key: ["sentence_embedding"] for key in ("module_input_name", "module_output_name")}
)
DENSE_KEYS = Keys(
    NORMALIZE_KEYS,
    read="out_features bias activation_function",
    harmless="in_features",  # The tensor's shape is checked.
)
DENSE_ACTIVATIONS = {
    f"torch.nn.{module}{name}": name
    for name in ("Identity", "Tanh", "GELU", "ReLU", "SiLU", "Sigmoid")
    for module in ("", "modules.linear." if name == "Identity" else "modules.activation.")
}
SCORE_KEYS = Keys(
    read="true_token_id false_token_id", only={"module_input_name": ["causal_logits"]}
)
# By the module's task, these name the model's output that it takes, and what it passes that on as.
OUTPUTS = {
    "feature-extraction": ("last_hidden_state", "token_embeddings"),
    "sequence-classification": ("logits", "scores"),
    "text-generation": ("logits", "causal_logits"),
}


def _settings(path: Path) -> ModelConfig:
    return ModelConfig(read_json_object(path, optional=True), str(path))


def _modules(path: Path) -> list[tuple[str, str]]:
    """Returns each module's class and folder. A class of the library goes by its bare name."""
    listed, modules = parse_json(read_text(path), path), []
    for module in listed if isinstance(listed, list) and listed else [None]:
        if not isinstance(module, dict) or not isinstance(kind := module.get("type"), str):
            raise ModelError(f"{path} must list a Transformer and then a Pooling")
        kind = kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind
        modules.append((kind, Path(str(module.get("path", ""))).name))
    return modules


def scores_by_tokens(folder: Path) -> bool:
    """Says whether a folder holds a reranker that is scored by the logits of a token or two."""
    path = folder / MODULES_FILE
    return path.is_file() and any(kind == "LogitScore" for kind, _ in _modules(path))


class SentenceFiles:
    """Holds sentence-transformers' settings for one model. Any of the files may be absent."""

    def __init__(self, folder: Path) -> None:
        self._folder, self.model = folder, _settings(folder / MODEL_FILE)
        versions = self.model.section("__version__")
        is_newer = versions.is_newer("sentence_transformers", CHECKED_VERSION)
        MODEL_KEYS.check(self.model, ANY_KEY if is_newer else None)
        name = next((name for name in TEXT_FILES if (folder / name).is_file()), TEXT_FILES[0])
        self.text = _settings(folder / name)
        self._modules = _modules(folder / MODULES_FILE) if (folder / MODULES_FILE).is_file() else []
        self.kinds = [kind for kind, _ in self._modules]

    def require_modules(self, *supported: list[str]) -> None:
        path = self._folder / MODULES_FILE
        if self.kinds not in supported:
            choices = " or ".join(f"[{', '.join(each)}]" for each in supported)
            raise ModelError(
                f"{path} lists {', '.join(self.kinds):.200}. Only {choices} is supported."
            )

    def pooling_mode(self) -> str:
        pooling = self._module_settings(1)
        POOLING_KEYS.check(pooling, ANY_KEY)
        for kind, place in self._modules:
            if kind == "Normalize":
                NORMALIZE_KEYS.check(_settings(self._folder / place / "config.json"))
        if self.prompt and not self.message_format:
            pooling.choice("include_prompt", [True], True)
        flagged = [
            mode for mode, key in MODES.items() if pooling.flag(f"pooling_mode_{key}", False)
        ]
        modes = pooling.get("pooling_mode", flagged or "mean")
        only = modes[0] if isinstance(modes, list) and len(modes) == 1 else modes
        return str(pooling.changed(pooling_mode=only).choice("pooling_mode", MODES, None))

    def dense_layers(self, mode: str) -> tuple[Dense, ...]:
        """Returns the Dense modules. Each row goes through them before it is pooled, so a layer is
        refused if that would give another result in this `mode`.
        """
        layers = []
        for index, (kind, place) in enumerate(self._modules):
            if kind != "Dense":
                continue
            own = self._module_settings(index)
            DENSE_KEYS.check(own, ANY_KEY)
            named = own.choice("activation_function", DENSE_ACTIVATIONS, "torch.nn.Tanh")
            activation, has_bias = DENSE_ACTIVATIONS[named], own.flag("bias", True)
            is_average = mode in ("mean", "weightedmean") and activation == "Identity"
            if mode not in ("cls", "lasttoken") and not is_average:
                raise own.error(
                    f"a Dense module with activation_function={named!r} is not supported after "
                    f"pooling by {mode}"
                )
            width = own.size("out_features")
            layers.append(Dense(f"dense_{index}", width, has_bias, activation, place))
        return tuple(layers)

    def verdicts(self) -> tuple[int, ...]:
        """Returns the LogitScore module's token for a match, and any for the opposite."""
        self.require_modules(["Transformer", "LogitScore"])
        own = self._module_settings(1)
        SCORE_KEYS.check(own, ANY_KEY)
        keys = ["true_token_id", "false_token_id"][: 1 + (own.get("false_token_id") is not None)]
        return tuple(own.size(key, least=0) for key in keys)

    def _module_settings(self, index: int) -> ModelConfig:
        file = self._folder / self._modules[index][1] / "config.json"
        return ModelConfig(read_json_object(file), str(file))

    @property
    def prompt(self) -> str:
        return self.model.section("prompts").text(self.model.text("default_prompt_name", ""), "")

    @property
    def message_format(self) -> str:
        """Returns the form of a message's content, or "" if texts skip the chat template."""
        modalities = self.text.section("modality_config")
        if modalities.get("message") is None:
            return ""
        formats = ["auto", "flat", "structured"]
        return str(modalities.section("message").choice("format", formats, "auto"))

    def input_fields(self, task: str) -> dict[str, Any]:
        """Returns the fields of `Pooling` that say how a text becomes tokens."""
        self._check_text(task)
        processing = self.text.section("processing_kwargs")
        stated = _settings(self._folder / "tokenizer_config.json").get("model_max_length")
        length = stated if isinstance(stated, int) and 0 < stated < LARGEST_SIZE else LARGEST_SIZE
        length = self.text.size("max_seq_length", length)
        for part in map(processing.section, ("common", "text")):
            TOKENIZER_KEYS.check(part, ANY_KEY)
            length = part.size("max_length", length)
        options = processing.section("chat_template")
        if self.message_format:
            TEMPLATE_KEYS.check(options)
            self.text.refuse(["do_lower_case"])
        return {
            "max_length": length,
            "prefix": self.prompt,
            "lowercases": self.text.flag("do_lower_case", False),
            "message_format": self.message_format,
            "template_options": dict(options.values)
            if self.message_format and options.values
            else None,
        }

    def _check_text(self, task: str) -> None:
        text, (taken, passed_on) = self.text, OUTPUTS[task]
        TEXT_KEYS.check(text, ANY_KEY)
        for key in LOADER_ARGUMENTS.split():
            LOADER_KEYS.check(text.section(key), ANY_KEY)
        PROCESSING_KEYS.check(text.section("processing_kwargs"), ANY_KEY)
        text.choice("transformer_task", [task], task)
        text.choice("module_output_name", [passed_on], passed_on)
        used = text.section("modality_config").section("message" if self.message_format else "text")
        used.choice("method", ["forward"], "forward")
        used.choice("method_output_name", [taken], taken)
