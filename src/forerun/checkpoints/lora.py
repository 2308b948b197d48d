"""Reads a LoRA adapter from PEFT's folder or from a GGUF file, for one model."""

import hashlib
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.checkpoints import adapter
from forerun.checkpoints.folder import STORED_FORMATS
from forerun.checkpoints.gguf import naming
from forerun.checkpoints.gguf.checkpoint import floats_in
from forerun.checkpoints.gguf.header import read_header
from forerun.checkpoints.model_file import ModelFile
from forerun.checkpoints.places import place_of
from forerun.checkpoints.tensor_names import is_spare, text_name
from forerun.checkpoints.weight_files import tensors_in
from forerun.errors import ModelError, check_float
from forerun.graph.graph import Graph
from forerun.graph.lora import Adapter, Factors
from forerun.graph.ops.linear import HeadLinear, Linear
from forerun.graph.weights import Weight
from forerun.model_config import ModelConfig
from forerun.models import GGUF_ARCHITECTURES
from forerun.models.family import Naming

PEFT_FACTOR = re.compile(r"(.*)\.lora_([AB])(?:\.\w+)?\.weight")
EMBEDDING_COPY = re.compile(r"\.(lm_head\.base_layer|embed_tokens|embeddings)\.weight$")
OF_IMAGES = re.compile(r"vision|visual|multi_modal|\.connector\.")
BY_HEAD = re.compile(r"[._](k|v|kv)_b(_proj)?\.weight$")
NEVER_RUN = re.compile(r"audio|^mtp\.")  # Sound is refused, and a drafter changes no answer.


class Base(NamedTuple):
    """Describes the model that an adapter must fit."""

    graph: Graph
    config: ModelConfig
    naming: Naming
    names: Collection[str]  # of its tensors
    dtype: str  # that the factors run in
    most_rank: int

    def matrices(self) -> Iterator[tuple[Weight, Weight]]:
        """Yields each weight that can be adapted, and the same under its module's name."""
        for op in self.graph.ops:
            if isinstance(op, Linear):
                weight = op.weight._replace(is_sorted=False)
                is_head = weight == self.graph.head
                yield weight, weight._replace(name="lm_head.weight") if is_head else weight


class _Pair(NamedTuple):
    """Holds the factors of one tensor of the model, which may be the matrices of several."""

    a: NDArray[Any]
    b: NDArray[Any]
    scale_at: Callable[[int], float]  # It takes the rank.


class _Use(NamedTuple):
    """Says which rows of a tensor one matrix is."""

    tensor: str
    total_rows: int
    rows: NDArray[np.intp]


def adapter_files(path: Path) -> list[Path]:
    """Returns the files that an adapter is read from, and raises if there is none at `path`."""
    if path.is_file():
        return [path]
    if weights := adapter.adapter_weights(path):
        return [path / adapter.ADAPTER_FILE, weights]
    raise ModelError(
        f"{path} is no adapter: it needs {adapter.ADAPTER_FILE} and {adapter.ADAPTER_WEIGHTS[0]}"
    )


def read_adapter(path: Path, base: Base) -> Adapter:
    pairs, uses, heads_take_turns = (_read_gguf if path.is_file() else _read_peft)(path, base)
    known = {use.tensor for use in uses.values()}
    adapts_images = False
    for name in sorted(pairs.keys() - known):
        if OF_IMAGES.search(name):  # Training on text alone leaves such a B at zero.
            adapts_images |= bool(pairs[name].b.any())
        elif not NEVER_RUN.search(name) and not is_spare(name, base.config):
            raise ModelError(f"{path} adapts {name:.200}, but {_why_not(name, base.graph)}")
    factors, digest = {}, hashlib.sha256()
    for weight, use in uses.items():
        if use.tensor not in pairs:
            continue
        label = f"{path}: the adapter of {use.tensor}"
        if ".linear_attn." in weight.name and heads_take_turns != base.config.get(
            "heads_take_turns", False
        ):
            raise ModelError(
                f"{label} orders its heads otherwise; use GGUF for both, or for neither"
            )
        a, b, scale = factors[weight] = _factors(label, pairs[use.tensor], use, weight, base)
        digest.update(repr((weight.name, weight.first_row, a.shape, np.float32(scale))).encode())
        digest.update(a.tobytes() + b.tobytes())
    if not factors:
        raise ModelError(f"{path} adapts none of the model's matrices")
    return Adapter(factors, digest.digest(), adapts_images)


def _why_not(name: str, graph: Graph) -> str:
    """Says why the tensor of this name takes no adapter."""
    if BY_HEAD.search(name) and graph.has(HeadLinear):
        return f"latent attention's matrices by head cannot be adapted. {adapter.HOW_TO_MERGE}"
    return "experts cannot be adapted" if "exp" in name else "the model has no such matrix"


def _factors(label: str, pair: _Pair, use: _Use, weight: Weight, base: Base) -> Factors:
    rank, inputs = len(np.atleast_1d(pair.a)), weight.shape[1]
    if not rank or (pair.a.shape, pair.b.shape) != ((rank, inputs), (use.total_rows, rank)):
        raise ModelError(
            f"{label} has the shapes {list(pair.b.shape)} and {list(pair.a.shape)}, "
            f"which do not fit the model's {[use.total_rows, inputs]}"
        )
    if rank > base.most_rank:
        raise ModelError(f"{label} has rank {rank}, which is over max_lora_rank ({base.most_rank})")
    with np.errstate(over="ignore"):
        a, b = pair.a.astype(base.dtype), pair.b[use.rows].astype(base.dtype)
    if not (np.isfinite(a).all() and np.isfinite(b).all()):
        raise ModelError(f"{label} holds NaN, or values too large for {base.dtype}")
    return Factors(a, b, pair.scale_at(rank))


def _paired(
    path: Path, halves: Mapping[tuple[str, str], NDArray[Any]], scale_of: Callable[[str], Any]
) -> dict[str, _Pair]:
    """Joins the tensors that are given by (the model's tensor, "a" or "b")."""
    for name, half in halves:
        if (name, other := "ab"[half == "a"]) not in halves:
            raise ModelError(f"{path}: the adapter of {name:.200} lacks its {other.upper()} matrix")
    return {name: _Pair(halves[name, "a"], halves[name, "b"], scale_of(name)) for name, _ in halves}


def _read_peft(folder: Path, base: Base) -> tuple[dict[str, _Pair], dict[Weight, _Use], bool]:
    file, config = adapter_files(folder)[1], adapter.adapter_config(folder)
    adapter.require_plain_lora(config)
    halves, modules = {}, {}
    for saved, tensor in tensors_in(ModelFile(file)).items():
        if _is_copy(saved, tensor.shape, config, base):
            continue
        if not (found := PEFT_FACTOR.fullmatch(saved)) or tensor.dtype not in STORED_FORMATS:
            raise ModelError(
                f"{file} has {saved:.200}, but only the float matrices lora_A and lora_B are "
                f"supported, and no modules_to_save or embeddings. {adapter.HOW_TO_MERGE}"
            )
        name = text_name(f"{found[1]}.weight", base.naming)
        modules[name] = found[1].removeprefix("base_model.model.")
        halves[name, found[2].lower()] = tensor.values.read()

    def scale_of(name: str) -> Callable[[int], float]:
        alpha, is_stabilized = _alpha(config, modules[name]), config.flag("use_rslora", False)
        return lambda rank: alpha / (math.sqrt(rank) if is_stabilized else rank)

    uses, names = {}, {*base.names, *modules}
    for weight, named in base.matrices():
        place = place_of(named, names, base.naming)
        rows = place.first_row + np.arange(weight.shape[0])
        uses[weight] = _Use(place.name, place.shape[0], rows)
    return _paired(file, halves, scale_of), uses, False


def _is_copy(saved: str, shape: tuple[int, ...], config: ModelConfig, base: Base) -> bool:
    """Says whether a tensor is the untrained embedding, which PEFT saves if the head is adapted."""
    head = base.graph.head
    is_whole = bool(EMBEDDING_COPY.search(saved)) and head is not None and shape == head.shape
    return is_whole and not config.get("modules_to_save")


def _alpha(config: ModelConfig, module: str) -> float:
    """Returns the alpha of the first pattern that the module's name ends with, or the usual one."""
    alpha = config.get("lora_alpha", 8)
    for pattern, own in config.section("alpha_pattern").values.items():
        try:
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                alpha = own
                break
        except re.error as error:
            raise config.error(f"alpha_pattern has {pattern!r:.80}: {error}") from None
    return check_float(f"{config.source}: lora_alpha", alpha, -1e9, 1e9)


def _read_gguf(file: Path, base: Base) -> tuple[dict[str, _Pair], dict[Weight, _Use], bool]:
    _, metadata, tensors = read_header(file)
    metadata.choice("general.type", ["adapter"], "model")
    metadata.choice("adapter.type", ["lora"], None)
    metadata.refuse(["adapter.alora.invocation_tokens"])
    kind = metadata.choice("general.architecture", GGUF_ARCHITECTURES, None)
    architecture, model_type = GGUF_ARCHITECTURES[kind], base.config.get("model_type", "")
    if not any(
        model_type.removesuffix("_text") == each.removesuffix("_text")
        for each in (*architecture.model_types, architecture.expert_type or "")
    ):
        raise ModelError(f"{file} is an adapter for {kind}, but the model is {model_type}")
    alpha = check_float(f"{file}: alpha", metadata.get("adapter.lora.alpha", 0), -1e9, 1e9)
    halves = {}
    for saved, tensor in tensors.items():
        name, _, half = saved.rpartition(".lora_")
        if half not in ("a", "b"):
            raise ModelError(f"{file} has {saved:.200}, but only lora_a and lora_b are supported")
        if not all(tensor.shape):
            raise ModelError(f"{file}: {saved:.200} is empty")
        halves[name, half] = floats_in(saved, tensor)
    uses = {}
    for weight, named in base.matrices():
        total = weight.stacked_rows or weight.shape[0]
        order = naming.stored_rows(architecture, named.name, total, base.graph.caches[0].head_dim)
        rows = order[weight.first_row :][: weight.shape[0]]
        uses[weight] = _Use(naming.tensor_name(architecture, named.name), total, rows)
    pairs = _paired(file, halves, lambda _: lambda rank: alpha / rank if alpha else 1)
    return pairs, uses, architecture.settings.get("heads_take_turns", False)
