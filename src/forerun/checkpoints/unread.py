"""Tells which of a folder's unread tensors could have changed the model's answers."""

import re
from collections.abc import Collection
from fnmatch import fnmatchcase

from forerun.checkpoints.places import SCALES
from forerun.checkpoints.quantized import COMPANIONS
from forerun.checkpoints.tensor_names import is_spare
from forerun.model_config import ModelConfig

IGNORED_KEY = "ignored_tensors"
# These modules lie beside the text model: encoders of other inputs, other tasks' heads, drafters.
BESIDE = re.compile(
    r"(model\.)?(cls|score|decoder|qa_outputs"
    r"|\w*(vision|visual|image|video|audio|modal|connector|projector|head|classifier|pooler|mtp)\w*"
    r")(\.|$)"
)
# These follow from the config, or serve to round activations and caches, which is not done here.
BUFFERS = re.compile(
    r"\.(position_ids|token_type_ids|(cos|sin)_cached|norm_factor|_extra_state"
    r"|([qkv]|kv|prob|\w*input|output|activation)_(global_)?(scale|zero_point)"
    r"|\w+_quantizer\._?amax)$"
)
MTP_COUNT_KEYS = ("num_nextn_predict_layers", "mtp_num_hidden_layers")


def telling(names: Collection[str], read: Collection[str], config: ModelConfig) -> list[str]:
    """Returns the names that are not among those `read`, and are not known to be harmless."""
    modules, drafting = {name.rpartition(".")[0] for name in read}, _mtp_layers(names, config)

    def is_harmless(name: str) -> bool:
        module = name.rpartition(".")[0]
        if BUFFERS.search(name) or is_spare(name, config):
            return True
        if module in modules:
            return name.endswith((SCALES, *COMPANIONS))
        is_beside = BESIDE.match(name) or name.startswith(drafting)
        return bool(is_beside) or is_spare(f"{module}.weight", config)

    return sorted(name for name in names if name not in read and not is_harmless(name))


def is_ignored(saved_name: str, config: ModelConfig) -> bool:
    """Says whether the user has asked to run the model without this tensor."""
    patterns = config.get(IGNORED_KEY, [])
    if not isinstance(patterns, list) or not all(isinstance(each, str) for each in patterns):
        raise config.error(f"{IGNORED_KEY} must be a list of strings, got {patterns!r:.80}")
    return any(fnmatchcase(saved_name, pattern) for pattern in patterns)


def _mtp_layers(names: Collection[str], config: ModelConfig) -> tuple[str, ...]:
    """Returns how the names begin in each MTP layer that is numbered after the model's own."""
    text = config.section("text_config") if config.get("text_config") else config
    first = text.size("num_hidden_layers", 0, least=0)
    count = max(text.size(key, 0, most=4096, least=0) for key in MTP_COUNT_KEYS)
    stated = (f"model.layers.{first + index}." for index in range(count))
    return *stated, *(name.partition("eh_proj.")[0] for name in names if ".eh_proj." in name)
