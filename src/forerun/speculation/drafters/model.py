"""Finds an MTP layer, an EAGLE-3 or a DFlash drafter, and checks it against its target."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.backends.platform import Platform
from forerun.checkpoints.folder import ConfigOnly, Folder
from forerun.checkpoints.locate import locate, open_checkpoint
from forerun.checkpoints.packed import PackedLayout
from forerun.checkpoints.shortlisted import SHORTLIST, token_ids
from forerun.checkpoints.source import Checkpoint
from forerun.checkpoints.tensor_names import mtp_name
from forerun.errors import ModelError, logger
from forerun.graph.graph import LAYER_STATES, LOGITS, Graph
from forerun.graph.op import Op
from forerun.graph.ops.elementwise import Add
from forerun.graph.ops.linear import Linear
from forerun.graph.ops.rows import Input, Select
from forerun.graph.weights import Weight
from forerun.layout import PANEL_CHANNELS, SLAB_POSITIONS
from forerun.model_config import ModelConfig
from forerun.models.blocks import EMBEDDING, HEAD
from forerun.models.drafters import mtp
from forerun.models.drafters.parts import NAMING, SHARED, DrafterGraphs, Target
from forerun.quantization.formats import Format, matrix_bytes, panel_bytes
from forerun.runner.component import Component, choose_layout, stored_formats
from forerun.runner.model import Model
from forerun.speculation.drafters.speculator import require_architecture

Builder = Callable[[ModelConfig, Collection[str], Target], DrafterGraphs]
DRAFT_TO_TARGET = "d2t"  # For each row of a short head, this tensor has its id less its number.
# A shortlist takes this share of the bytes that a step of the target reads, within these tokens.
SHORTLIST_SHARE, SHORTEST, LONGEST = 0.035, 8192, 32768
MOST_ROWS = 512  # of a pass, beside a page. A target may have far longer steps.


class DrafterSource(NamedTuple):
    """Says where a drafter is, and how it is to be stored."""

    name: str | None  # An MTP layer without one is in the target's own files.
    revision: str | None
    quantization: str | None
    checks_architecture: bool = True


def target_of(model: Model) -> Target:
    assert model.graph.head
    return Target(model.name, len(model.graph.layer_inputs) - 1, model.embedding, model.graph.head)


def mtp_part(checkpoint: Checkpoint, layer: int) -> Checkpoint | None:
    """Returns the checkpoint in which the MTP layer has this number, if it has such a layer."""
    if isinstance(checkpoint, Folder):
        checkpoint = checkpoint.renamed(partial(mtp_name, layer))
    return checkpoint if f"model.layers.{layer}.eh_proj.weight" in checkpoint.names else None


@dataclass(frozen=True)
class DrafterModel(Component):
    """A DrafterModel is a drafter that has a cache. Its layout has only its own weights."""

    graphs: DrafterGraphs
    head_ids: NDArray[np.int64] | None = None  # the tokens of a head that has only some
    common: NDArray[np.int64] | None = None  # tokens by their frequency, the commonest first

    @classmethod
    def of_mtp(cls, source: DrafterSource, target: Model) -> "DrafterModel":
        facts, checkpoint = target_of(target), target.checkpoint
        graphs = mtp.build(target.family, target.config, facts)
        if source.name:
            path = locate(source.name, source.revision, weights=True, access=target.access)
            checkpoint = open_checkpoint(path, weights=True)
            own = target.family.settings(checkpoint.config)
            for what, key in (("hidden size", "hidden_size"), ("depth", "num_hidden_layers")):
                facts.require_fit(own, what, own.get(key), target.config.get(key, own.get(key)))
        part = checkpoint if target.is_dummy else mtp_part(checkpoint, facts.num_layers)
        if not part:
            raise ModelError(
                f"{source.name or target.name} has no MTP layer. Some files leave it out; "
                "if another file has it, give that as the speculative model."
            )
        return cls("mtp", part, _layout(part, graphs, source), target.is_dummy, graphs)

    @classmethod
    def load(cls, build: Builder, source: DrafterSource, target: Model) -> "DrafterModel":
        facts, name = target_of(target), str(source.name)

        def vet(folder: Path) -> None:
            if not folder.is_dir():
                raise ModelError(f"{name} is a file, and this drafter is a folder or a hub id")
            config = ConfigOnly(folder).config
            build(config, (EMBEDDING, HEAD), facts)
            if source.checks_architecture:
                verifier = config.section("speculators_config").section("verifier")
                require_architecture(config, verifier.get("architectures"), target)

        has_weights = not target.is_dummy
        folder = locate(name, source.revision, weights=has_weights, vet=vet, access=target.access)
        vet(folder)
        if target.is_dummy:
            only = ConfigOnly(folder)
            is_short = only.config.get("draft_vocab_size")
            graphs = build(only.config, (EMBEDDING, HEAD) if is_short else (), facts)
            return cls(name, only, _layout(only, graphs, source), True, graphs)
        checkpoint = Folder(folder, NAMING)
        graphs = build(checkpoint.config, checkpoint.names, facts)
        layout = _layout(checkpoint, graphs, source)
        known = {*(w.name for w in layout.extents), EMBEDDING}
        if unused := [n for n in checkpoint.names if n.endswith(".weight") and n not in known]:
            logger.warning(
                "%s: the config has no use for %s, so drafts may be poor", folder, min(unused)
            )
        head_ids = _head_ids(checkpoint, graphs, target.vocabulary)
        common = token_ids(checkpoint, SHORTLIST, target.vocabulary)
        return cls(name, checkpoint, layout, False, graphs, head_ids, common)

    def shared_weights(self) -> dict[Weight, Weight]:
        """Returns the target's weights that it reads, by its own names for them."""
        used = (weight for graph in self.graphs.all for weight in graph.weights)
        aliases = (weight for weight in used if weight not in self.layout.extents)
        return {each: each._replace(name=each.name.removeprefix(SHARED)) for each in aliases}

    def formats_beside(self, target: Model) -> dict[Weight, Format]:
        known, shared = target.layout.formats, self.shared_weights().items()
        return {**self.layout.formats, **{alias: known[w] for alias, w in shared if w in known}}

    def runnable(self, target: Model) -> tuple[dict[Graph, Graph], dict[Weight, Format]]:
        """Returns what runs for each of its graphs, and all formats. A head has only the rows of
        any shortlist, and DSpark's bias is added to a row of the block's logits.
        """
        formats, size = self.formats_beside(target), self.shortlist_size(target)
        graphs = {graph: _shortened(graph, size) for graph in self.graphs.all}
        formats |= {own.head: formats[g.head] for g, own in graphs.items() if own.head and g.head}
        if markov := self.graphs.block and self.graphs.block.markov:
            outputs, head = graphs[markov].outputs, graphs[markov].head
            logits = Add(Select(Input(LOGITS, outputs[LOGITS].width)), outputs[LOGITS])
            graphs[markov] = Graph({**outputs, LOGITS: logits}, head)
        return graphs, formats

    def shortlist_size(self, target: Model) -> int:
        """Returns how many tokens its head runs on, or 0 for all that it has."""
        head = self.graphs.drafting.head
        assert head
        panels = SHORTLIST_SHARE * target.bytes_read(1)
        panels //= panel_bytes(self.formats_beside(target)[head], head.shape[1])
        size = min(max(int(panels) * PANEL_CHANNELS, SHORTEST), LONGEST)
        return size if size < head.shape[0] >= target.vocabulary else 0

    def bytes_on(self, platform: Platform, target: Model, rows: int) -> int:
        """Returns what it takes beside its cache, if its target's steps have so many rows."""
        (graphs, formats), size = self.runnable(target), self.shortlist_size(target)
        heads = filter(None, {graph.head for graph in graphs.values()})
        total = self.layout.size + sum(matrix_bytes(formats[h], size, h.shape[1]) for h in heads)
        total += sum(
            platform.working_bytes(g, formats, min(rows, MOST_ROWS)) for g in graphs.values()
        )
        plain, read = target.graph, target.graph.with_layer_outputs(self.graphs.layers)
        less, more = (platform.working_bytes(g, target.layout.formats, rows) for g in (plain, read))
        return total + max(0, more - less)

    @property
    def position_bytes(self) -> int:
        """Returns what a token takes in its cache, with its share of its page's last state."""
        filling = self.graphs.filling
        state = 0 if self.graphs.block else 4 * filling.inputs[LAYER_STATES].width // SLAB_POSITIONS
        return state + sum(cache.position_bytes for cache in filling.caches)


def _shortened(graph: Graph, size: int) -> Graph:
    if not (size and (head := graph.head)):
        return graph
    short = head._replace(name=f"short.{head.name}", shape=(size, head.shape[1]))

    def rule(_: Op, op: Op) -> Op:
        return replace(op, weight=short) if isinstance(op, Linear) and op.weight == head else op

    return replace(graph.rewritten(rule), head=short)


def _layout(checkpoint: Checkpoint, graphs: DrafterGraphs, source: DrafterSource) -> PackedLayout:
    own = (w for graph in graphs.all for w in graph.weights if not w.name.startswith(SHARED))
    return choose_layout(stored_formats(checkpoint, own), "auto", source.quantization)


def _head_ids(folder: Folder, graphs: DrafterGraphs, vocabulary: int) -> NDArray[np.int64] | None:
    assert graphs.drafting.head
    if (rows := graphs.drafting.head.shape[0]) == vocabulary:
        return None
    found = folder.whole(DRAFT_TO_TARGET) if DRAFT_TO_TARGET in folder.names else np.empty(0)
    if found.shape == (rows,) and found.dtype.kind in "iu":
        ids = found.astype(np.int64) + np.arange(rows)
        if ids.min() >= 0 and ids.max() < vocabulary:
            return ids
    raise ModelError(
        f"{folder.path}: {DRAFT_TO_TARGET} must lead from {rows} rows to ids below {vocabulary}"
    )
