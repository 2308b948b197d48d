"""Loads a speculator, checks it against its target, and builds the backends that run its steps."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.backends.backend import Backend, BackendConfig
from forerun.backends.platform import Platform
from forerun.backends.step import NamedRows, Span, Step, StepResult
from forerun.checkpoints.folder import ConfigOnly
from forerun.checkpoints.locate import locate
from forerun.checkpoints.shortlisted import ShortlistedFolder
from forerun.errors import ModelError, logger
from forerun.graph.graph import HIDDEN_STATE, Graph
from forerun.layout import SLAB_POSITIONS
from forerun.model_config import ModelConfig
from forerun.models import FAMILIES
from forerun.models.speculator import Speculator
from forerun.runner.component import Component, choose_layout, stored_formats
from forerun.runner.model import Model


def _require_fit(config: ModelConfig, target: Model, checks_architecture: bool) -> Speculator:
    """Returns the speculator's shape, or raises if it was made for another kind of model."""
    shape = Speculator.read(config)
    for name, ours, theirs in (
        ("hidden size", shape.hidden_size, target.hidden_size),
        ("vocabulary", shape.vocabulary, target.vocabulary),
    ):
        if ours != theirs:
            raise config.error(
                f"the speculator is for a {name} of {ours}, but {target.name} has {theirs}"
            )
    if checks_architecture:
        require_architecture(config, config.get("base_model_archs"), target)
    return shape


def require_architecture(config: ModelConfig, named: Any, target: Model) -> None:
    """Raises if a speculator or a drafter has `named` architectures, and none is the target's."""
    bases = [str(name) for name in (named if isinstance(named, list) else [named]) if name]
    own = list(target.family.architectures)
    if target.checkpoint.path.is_file():  # GGUF gives some families one name.
        kinds = {kind for each in target.family.in_gguf.values() for kind in each.model_types}
        own += [name for f in FAMILIES for name, kind in f.architectures.items() if kind in kinds]
    if bases and not set(bases) & set(own):
        raise config.error(
            f"the speculator is for {', '.join(bases)}, but {target.name} is a "
            f"{target.family.architecture}. skip_model_check uses it all the same."
        )


@dataclass(frozen=True)
class SpeculatorModel(Component):
    """A SpeculatorModel is a drafter without a cache."""

    checkpoint: ShortlistedFolder
    shape: Speculator
    graphs: list[Graph]  # by step

    @classmethod
    def load(
        cls,
        name: str,
        revision: str | None,
        target: Model,
        dtype: str,
        quantization: str | None,
        checks_architecture: bool = True,
    ) -> "SpeculatorModel":
        def vet(folder: Path) -> Speculator:
            if not folder.is_dir():
                raise ModelError(f"{name} is a file, and a speculator is a folder or a hub id")
            return _require_fit(ConfigOnly(folder).config, target, checks_architecture)

        folder = locate(name, revision, weights=True, vet=vet, access=target.access)
        shape = vet(folder)
        checkpoint = ShortlistedFolder(folder, shape.vocabulary)
        if checks_architecture and not checkpoint.config.get("base_model_archs"):
            logger.warning(
                "the speculator %s has no base_model_archs, so its fit to %s is unchecked but for "
                "the sizes. If it is for another model, it only costs time. "
                "skip_model_check silences this notice.",
                *(name, target.name),
            )
        listed = checkpoint.shortlist
        graphs = shape.graphs(shape.vocabulary if listed is None else len(listed))
        stored = stored_formats(checkpoint, (w for graph in graphs for w in graph.weights))
        layout = choose_layout(stored, dtype, quantization)
        return cls(name, checkpoint, layout, False, shape, graphs)


class SpeculatorRunner:
    """Runs a speculator's steps, with one backend for each distinct graph."""

    def __init__(
        self, model: SpeculatorModel, platform: Platform, max_rows: int, threads: int
    ) -> None:
        self.model, layout = model, model.layout
        weights = layout.views(model.packed_weights(threads))
        shared = layout.formats, weights, (), SLAB_POSITIONS, max_rows, threads
        listed = model.checkpoint.shortlist
        self.ids = None if listed is None else listed.astype(np.int32)  # of the logits
        self.backends: dict[Graph, Backend] = {}
        lender = None
        for graph in dict.fromkeys(model.graphs):
            config = BackendConfig(graph, *shared, head_tokens=self.ids, lender=lender)
            self.backends[graph] = lender = platform.build(config)
        self.in_order = [self.backends[graph] for graph in model.graphs]  # by step
        self.picks = self.in_order[0].picks  # Then it gives tokens, and not places in `ids`.

    def first_states(self, hidden: NDArray[np.float32]) -> NamedRows:
        """Returns the target's hidden states, with zeros for any others."""
        inputs = self.model.graphs[0].inputs
        zeros = {name: np.zeros((len(hidden), op.width), np.float32) for name, op in inputs.items()}
        return zeros | {HIDDEN_STATE: hidden}

    def next_states(self, result: StepResult, rows: Any) -> NamedRows:
        """Returns the states of the rows that go on, which any index of NumPy's may choose."""
        return {name: result.outputs[name][rows] for name in self.model.graphs[0].inputs}

    def run(self, step: int, tokens: Sequence[int], states: NamedRows) -> StepResult:
        """Runs a row for each token. The logits are of the shortlist, if there is one."""
        graph, spans = self.model.graphs[step], tuple([Span((each,), 0, (), 1) for each in tokens])
        return self.backends[graph].run(Step(spans, list(graph.outputs), inputs=states))
