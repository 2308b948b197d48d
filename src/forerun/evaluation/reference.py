"""Runs a model through transformers in float32, as an independent reference."""

from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.checkpoints.folder import Folder
from forerun.checkpoints.places import place_of
from forerun.checkpoints.tensor_names import text_name
from forerun.errors import ModelError, import_extra
from forerun.graph.weights import Weight
from forerun.models.family import Naming
from forerun.quantization.formats import FLOAT_FORMATS, panel_bytes
from forerun.runner.model import Model
from forerun.runner.runner import Runner


class Divergence(NamedTuple):
    """Describes the first token at which an output differs from the reference's."""

    position: int  # in the output
    expected: int
    found: int
    margin: float  # how far the reference's logit for its own token is above that for ours


def import_transformers() -> Any:
    import_extra("torch", "compare")
    transformers = import_extra("transformers", "compare")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


def _generates(config_class: type) -> bool:
    """Says whether transformers has a model for such a config that takes only text."""
    return config_class in import_transformers().MODEL_FOR_CAUSAL_LM_MAPPING


def _target(part: Weight, parameters: dict[str, Any], naming: Naming) -> Any:
    """Returns a view of the place where transformers has a vector, or one matrix of a weight."""
    place = place_of(part.source, parameters, naming)
    whole = place.rows(parameters[place.name].view(place.shape), 0, part.source.shape[0])
    if not part.cut:
        return whole
    own = whole.view(part.experts, -1, whole.shape[1])[part.expert, part.cut.first_row :]
    return own[: part.shape[1]].T if part.cut.is_transposed else own[: part.shape[0]]


def _config_of(model: Model, transformers: Any) -> Any:
    """Builds transformers' config for a model that it cannot load from its files."""
    values = {key: value for key, value in model.config.values.items() if value is not None}
    kind = model.family.model_type
    if model.family.architecture.endswith("ForConditionalGeneration"):
        kind += "_text"
    is_known = kind in transformers.CONFIG_MAPPING and _generates(transformers.CONFIG_MAPPING[kind])
    if not is_known or any(cache.latent_dim or cache.pooling for cache in model.graph.caches):
        raise ModelError(
            f"{model.name} can be compared with transformers only from a folder of unquantized "
            "weights. To see what quantization changes, give that folder and -q."
        )
    unwanted = ["model_type", "text_config", "vision_config", "architectures", "eos_token_id"]
    unwanted += ("quantization_config",)
    kept = {key: value for key, value in values.items() if key not in unwanted}
    kept |= {"sliding_window": model.config.get("sliding_window"), "pad_token_id": None}
    if limit := model.graph.short_rope_limit:  # Phi-3's default would replace the scaling's own.
        kept["original_max_position_embeddings"] = limit
    return transformers.AutoConfig.for_model(kind, **deepcopy(kept))


def _group_heads(model: Model, parameters: dict[str, Any]) -> None:
    """Puts the recurrent heads of a GGUF file in the order that transformers expects."""
    family = model.family
    grouped = family.build(model.config.changed(heads_take_turns=False), model.checkpoint.names)
    for weight in {each.name: each for each in model.graph.weights}.values():
        whole = weight._replace(shape=weight.stored_shape)
        if (order := next(iter(family.in_gguf.values())).head_order(grouped, whole)) is not None:
            values = parameters[weight.name].view(whole.shape)
            values = values.T if "out_proj" in weight.name else values
            values.copy_(values[np.argsort(order)])


class Reference:
    def __init__(self, runner: Runner, dtype: str = "float32", device: str = "cpu") -> None:
        """Loads the model into transformers, with each weight rounded as Forerun has rounded it.
        What is left of a difference is then the engine's doing, and not the cost of quantization.
        """
        transformers = import_transformers()
        import torch

        from forerun.backends.pytorch import to_device

        model, loader = runner.model, transformers.AutoModelForCausalLM
        is_loaded = model.checkpoint.path.is_dir() and not model.is_dummy
        is_loaded &= {*model.stored.values()} <= {*FLOAT_FORMATS}
        folder = model.checkpoint.path
        if is_loaded:
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        else:
            config = _config_of(model, transformers)
        if not _generates(type(config)):
            loader = transformers.AutoModelForImageTextToText
        self._short_rope_limit = runner.short_rope_limit
        options = {"config": config, "dtype": getattr(torch, dtype), "trust_remote_code": False}
        if is_loaded:
            self.model = loader.from_pretrained(folder, **options).to(device).eval()
        else:
            with torch.device(device):
                self.model = loader.from_config(**options).eval()
        naming = model.family.naming
        tensors = self.model.state_dict()
        parameters = {text_name(name, naming): each for name, each in tensors.items()}
        for weight, (begin, end) in model.layout.extents.items():
            format, data = model.layout.formats.get(weight), runner.packed[begin:end]
            if is_loaded and (not format or format.name in ("float32", model.stored[weight])):
                continue
            for part, own in zip(weight.parts(), np.split(data, len(weight.parts())), strict=True):
                if format:
                    channels, columns = weight.shape
                    panels = to_device(own.reshape(-1, panel_bytes(format, columns)), device)
                    values = format.unpack(panels, torch)[:channels, :columns]
                    if weight.is_sorted and isinstance(model.checkpoint, Folder):
                        order = model.checkpoint.column_order(weight._replace(is_sorted=False))
                        values = values[:, np.argsort(np.asarray(order))]
                else:
                    lowered = own.view(np.float32) - np.float32(weight.zero_centered)
                    values = torch.from_numpy(lowered)
                stored = (-values).log() if weight.is_rate else values
                _target(part, parameters, naming).copy_(stored)
        if model.config.get("heads_take_turns"):
            _group_heads(model, parameters)

    def logits(self, tokens: list[int]) -> NDArray[np.float32]:
        """Returns [tokens, vocabulary], each row as if no token followed it.

        transformers chooses LongRoPE's factors by its input's length, so the positions within the
        original context take a pass of their own.
        """
        import torch

        with torch.inference_mode():
            rows: NDArray[np.float32] = self.model(torch.tensor([tokens])).logits[0].numpy()
        if len(tokens) > (limit := self._short_rope_limit):
            rows[:limit] = self.logits(tokens[:limit])
        return rows

    def first_divergence(self, prompt: list[int], ours: list[int]) -> Divergence | None:
        """Returns where our tokens first differ from the reference's greedy ones, if they do.

        Up to the first difference, one pass over our tokens is the reference's greedy run.
        """
        rows = self.logits(prompt + ours[:-1])[len(prompt) - 1 :]
        for index, (logits, found) in enumerate(zip(rows, ours, strict=True)):
            expected = int(logits.argmax())
            if expected != found:
                return Divergence(index, expected, found, float(logits[expected] - logits[found]))
        return None
