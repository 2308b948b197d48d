"""Represents a model as its files describe it, before any weight is read."""

import os
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.backends.platform import Platform
from forerun.capabilities import Capability, Pooling
from forerun.checkpoints.adapter import adapter_weights, warn_of_adapter
from forerun.checkpoints.download import HubAccess
from forerun.checkpoints.folder import Folder
from forerun.checkpoints.locate import locate, open_checkpoint
from forerun.checkpoints.ngram_table import NgramTable, open_table
from forerun.checkpoints.packed import PackedLayout
from forerun.checkpoints.pooling import read_pooling
from forerun.checkpoints.quantization_config import refuse_unknown_quantization
from forerun.checkpoints.quantized import IRREGULAR
from forerun.checkpoints.stores.ollama import Modelfile, modelfile_of
from forerun.config.arguments import EngineArgs, checked
from forerun.errors import logger
from forerun.graph.graph import HIDDEN_STATE, LOGITS, Graph
from forerun.graph.op import Op
from forerun.graph.ops.attention import StoreKv
from forerun.graph.ops.elementwise import Gather
from forerun.graph.ops.experts import ExpertLinear
from forerun.graph.ops.linear import HeadLinear, Linear
from forerun.graph.ops.rows import Embed, NgramRows
from forerun.graph.sharding import shard
from forerun.graph.weights import Weight
from forerun.machine import format_bytes
from forerun.model_config import ModelConfig
from forerun.models import family_of
from forerun.models.blocks import EMBEDDING, HEAD
from forerun.models.family import Family
from forerun.quantization.formats import (
    COMPACT_FORMATS,
    FLOAT_FORMATS,
    FORMATS,
    QUANTIZATIONS,
    bits_per_weight,
)
from forerun.runner.component import Component, choose_layout, stored_formats


@dataclass(frozen=True)
class Model(Component):
    """A Model is the component that answers: a decoder, or an encoder of text."""

    family: Family
    config: ModelConfig
    graph: Graph
    stored: dict[Weight, str]  # the format that each weight has in the checkpoint
    access: HubAccess  # Its tokenizer and any model that drafts are fetched likewise.
    pooling: Pooling | None  # if it does not generate
    tables: list[NgramTable]  # These stay in the checkpoint's files.
    modelfile: Modelfile | None = None  # if it lies in Ollama's store

    @classmethod
    def of(cls, args: EngineArgs) -> "Model":
        """Finds or downloads a model, and checks its config against its tensors' shapes.

        An adapter beside it gets a warning, unless `enable_lora` leaves it to the caller.
        """
        name, runner, quantization = os.fspath(args.model), args.runner, args.quantization
        access, is_dummy = HubAccess.of(args), args.is_dummy

        def describe(path: Path, is_config_only: bool = True) -> Model:
            overrides = args.hf_overrides or {}
            checkpoint = open_checkpoint(path, weights=not is_config_only, overrides=overrides)
            if not is_dummy:  # Random weights take the formats that the settings give.
                refuse_unknown_quantization(checkpoint.config)
            family = family_of(checkpoint.config)
            config = family.settings(checkpoint.config)
            graph = family.build(config, checkpoint.names)
            if not graph.caches:
                raise config.error("a model without any attention layer is not supported")
            unpruned, pooling = graph, None
            if graph.is_encoder or runner != "generate":
                pooling = read_pooling(checkpoint, graph.is_encoder, runner == "pooling")
            if pooling:
                if runner == "generate":
                    pooling.capability.require(Capability.GENERATE, name)
                graph = family.for_pooling(graph, config, pooling)
                if pooling.dense and isinstance(checkpoint, Folder):
                    checkpoint = checkpoint.with_dense(pooling.dense)
            stored = stored_formats(checkpoint, graph.weights)
            has_head = unpruned.head and unpruned.head.name in checkpoint.names
            tables = [open_table(op, checkpoint) for op in graph.ops if isinstance(op, NgramRows)]
            used = [*graph.weights, *(unpruned.weights if has_head else ())]
            used += [tensor for table in tables for tensor in table.tensors]
            checkpoint.check_unused([weight.source for weight in used])
            is_plain = all(format in FLOAT_FORMATS for format in stored.values())
            if is_plain and quantization not in (None, *QUANTIZATIONS):
                raise config.error(
                    f"quantization={quantization!r} is for a checkpoint that is quantized so, and "
                    f"this one is not. To quantize it, use {' or '.join(QUANTIZATIONS)}."
                )
            layout = choose_layout(stored, args.dtype, quantization, graph.head)
            graph = graph.rewritten(_with_int8_cache) if args.kv_cache_dtype == "int8" else graph
            return cls(
                name,
                checkpoint,
                layout,
                is_dummy,
                family,
                config,
                graph,
                stored,
                access,
                pooling,
                tables,
            )

        if modelfile := modelfile_of(name, args.revision):
            return replace(describe(modelfile.weights, is_dummy), modelfile=modelfile)
        path = locate(name, args.revision, weights=not is_dummy, vet=describe, access=access)
        model = describe(path, is_dummy)
        if not is_dummy and (args.enable_lora is False or not adapter_weights(path)):
            warn_of_adapter(path, name)
        return model

    @classmethod
    def to_generate(cls, name: str | Path, **arguments: Any) -> "Model":
        """Returns a model that generates, for a use that applies no adapter."""
        return cls.of(checked(EngineArgs(name, runner="generate", enable_lora=False, **arguments)))

    def converted(self, dtype: str, quantization: str | None) -> "Model":
        layout = choose_layout(self.stored, dtype, quantization, self.graph.head)
        return replace(self, layout=layout)

    def laid_out_for(self, platform: Platform, ranks: int = 1) -> "Model":
        """Returns the model with its weights in the form that a platform runs. No bit changes with
        a compact format.
        """
        model = self._with_sorted_columns() if platform.is_native and ranks == 1 else self
        if not platform.is_compact:
            return model
        formats = {w: COMPACT_FORMATS.get(f.name, f) for w, f in model.layout.formats.items()}
        return replace(model, layout=PackedLayout.of(list(model.layout.extents), formats))

    def _with_sorted_columns(self) -> "Model":
        """Returns the model in which act-order matrices run in their own bytes.

        Their columns are sorted by group, and the products' inputs with them.
        """
        checkpoint, gathers = self.checkpoint, dict[tuple[Op, bytes], Op]()
        if not isinstance(checkpoint, Folder) or IRREGULAR not in self.stored.values():
            return self
        stored, formats = dict(self.stored), dict(self.layout.formats)

        def rule(_: Op, op: Op) -> Op:
            if not isinstance(op, Linear) or op.weight == self.graph.head:
                return op
            if (order := checkpoint.column_order(op.weight)) is None:
                return op
            weight = op.weight._replace(is_sorted=True)
            stored[weight] = checkpoint.stored_format(weight)
            formats[weight] = min(FORMATS[stored[weight]], formats[op.weight], key=bits_per_weight)
            x = gathers.setdefault((op.x, order.tobytes()), Gather(op.x, tuple(order.tolist())))
            return replace(op, x=x, weight=weight)

        graph = self.graph.rewritten(rule)
        formats = {weight: formats[weight] for weight in graph.weights if weight in formats}
        layout = PackedLayout.of(graph.weights, formats)
        stored = {weight: stored[weight] for weight in graph.weights}
        return replace(self, graph=graph, stored=stored, layout=layout)

    def sharded(self, rank: int, ranks: int) -> "Model":
        graph = shard(self.graph, self.layout.formats, rank, ranks)
        stored = {weight: self.stored[weight.whole] for weight in graph.weights}
        formats = {w: self.layout.formats[w.whole] for w in graph.weights if len(w.shape) == 2}
        layout = PackedLayout.of(graph.weights, formats)
        return replace(self, graph=graph, stored=stored, layout=layout)

    @property
    def capability(self) -> Capability:
        return self.pooling.capability if self.pooling else Capability.GENERATE

    @property
    def vocabulary(self) -> int:
        if self.pooling:
            return next(op.table.shape[0] for op in self.graph.ops if isinstance(op, Embed))
        return self.graph.outputs[LOGITS].width

    @property
    def hidden_size(self) -> int:
        return self.graph.outputs[HIDDEN_STATE].width

    @property
    def embedding(self) -> Weight:
        tables = (op.table for op in self.graph.ops if isinstance(op, Embed))
        return next(table for table in tables if table.name in (EMBEDDING, HEAD))

    @property
    def context_length(self) -> int:
        return self.family.context_length(self.config)

    @property
    def is_quantized(self) -> bool:
        return any(format.name not in FLOAT_FORMATS for format in self.layout.formats.values())

    @property
    def expert_bytes(self) -> int:
        routed = (op.weight for op in self._products if isinstance(op, ExpertLinear))
        return sum(map(self.layout.bytes_of, routed))

    def bytes_read(self, rows: float) -> float:
        """Returns the bytes of matrices that a step reads, if its rows choose experts at random."""
        return sum(
            self.layout.bytes_of(op.weight)
            * (op.expected_share(rows) if isinstance(op, ExpertLinear) else 1)
            for op in self._products
        )

    @cached_property
    def _products(self) -> list[Linear | ExpertLinear | HeadLinear]:
        return [op for op in self.graph.ops if isinstance(op, Linear | ExpertLinear | HeadLinear)]

    def eos_tokens(self, of_tokenizer: int | None) -> list[int]:
        generation = self.checkpoint.generation_config
        named = generation.get("eos_token_id", self.config.get("eos_token_id"))
        candidates = [of_tokenizer, *(named if isinstance(named, list) else [named])]
        valid = [t for t in candidates if isinstance(t, int) and 0 <= t < self.vocabulary]
        if invalid := [t for t in candidates if t is not None and not isinstance(t, int)]:
            logger.warning(
                "%s: the eos_token_id %.40r is no integer; ignored", self.name, invalid[0]
            )
        return list(dict.fromkeys(valid))

    def packed_weights(self, threads: int, is_paged: bool = False) -> NDArray[np.uint8]:
        formats = self.layout.formats
        if foreign := [weight for weight in formats if self.stored[weight] not in FORMATS]:
            logger.warning(
                "there is no kernel for %s, so %d tensors run as %s and take %s; "
                "all weights take %s",
                ", ".join(sorted({self.stored[weight] for weight in foreign})),
                len(foreign),
                formats[foreign[0]].name,
                format_bytes(sum(map(self.layout.bytes_of, foreign))),
                format_bytes(self.layout.size),
            )
        # The tokenizer and the other small files are read by now, and must be this version's.
        for file in self.checkpoint.files:
            file.require_current()
        return super().packed_weights(threads, is_paged)


def _with_int8_cache(_: Op, op: Op) -> Op:
    return replace(op, cache=op.cache._replace(is_int8=True)) if isinstance(op, StoreKv) else op
