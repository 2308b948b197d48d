"""llama.cpp, through its C interface, as a peer to measure and test against."""

import ctypes
import sys
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.errors import import_extra
from forerun.llm import LLM

BATCH_ROWS = 2048


@cache
def library() -> Any:
    module = import_extra("llama_cpp", "peer")

    @module.llama_log_callback  # type: ignore[untyped-decorator]
    def log(level: int, text: bytes, _: object) -> None:
        if level == 4:  # errors only
            sys.stderr.write(text.decode(errors="replace"))

    module.forerun_log = log  # The library holds only a pointer to it.
    module.llama_log_set(log, ctypes.c_void_p(0))
    module.llama_backend_init()
    return module


def unquantized_file(llm: LLM, path: Path) -> Path:
    """What llama.cpp's own quantizer starts from."""
    from forerun.export.gguf_file import write_gguf
    from forerun.export.vocabulary import tokenizer_metadata

    runner, tokenizer = llm._parts.engine.runner, llm.get_tokenizer()
    model = runner.model
    metadata = tokenizer_metadata(tokenizer, model.checkpoint.path, model)
    write_gguf(model, None, metadata, path, runner.num_threads)
    return path


def quantize(source: Path, target: Path, kind: str) -> Path:
    """With llama.cpp's quantizer. `kind` is a name such as Q4_K_M."""
    api = library()
    params = api.llama_model_quantize_default_params()
    params.ftype = getattr(api, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if api.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(params)):
        raise ValueError(f"llama.cpp could not quantize {source}")
    return target


class LlamaCpp:
    """With the library's default settings, as its own benchmark has them."""

    def __init__(self, path: Path, threads: int, context: int, sequences: int = 1) -> None:
        """`context` is the room for each sequence."""
        self._api = api = library()
        self._batch = api.llama_batch_init(BATCH_ROWS, 0, 1)
        self._model = api.llama_model_load_from_file(bytes(path), api.llama_model_default_params())
        self._context = None
        if self._model:
            params = api.llama_context_default_params()
            params.n_ctx, params.n_seq_max = context * sequences, sequences
            params.n_threads = params.n_threads_batch = threads
            params.n_batch = BATCH_ROWS
            self._context = api.llama_init_from_model(self._model, params)
        if not self._context:
            raise ValueError(f"llama.cpp cannot load {path}")
        self.vocabulary: int = api.llama_vocab_n_tokens(api.llama_model_get_vocab(self._model))

    def __del__(self) -> None:
        if hasattr(self, "_context"):
            self._api.llama_batch_free(self._batch)
            self._api.llama_free(self._context)
            self._api.llama_model_free(self._model)

    def forget(self, from_position: int = 0) -> None:
        memory = self._api.llama_get_memory(self._context)
        self._api.llama_memory_seq_rm(memory, -1, from_position, -1)

    def run(self, rows: Sequence[tuple[int, int, int, bool]]) -> NDArray[np.float32]:
        """A row is (token, position, sequence, whether its logits are wanted). Returns those."""
        batch = self._batch
        batch.n_tokens = len(rows)
        for index, (token, position, sequence, is_wanted) in enumerate(rows):
            batch.token[index], batch.pos[index], batch.logits[index] = token, position, is_wanted
            batch.n_seq_id[index], batch.seq_id[index][0] = 1, sequence
        if status := self._api.llama_decode(self._context, batch):
            raise ValueError(f"llama.cpp failed to decode (status {status})")
        shape = sum(row[3] for row in rows), self.vocabulary
        if not shape[0]:
            return np.empty(shape, np.float32)
        return np.ctypeslib.as_array(self._api.llama_get_logits(self._context), shape)

    def logits(self, tokens: list[int], first: int) -> Iterator[NDArray[np.float32]]:
        """Of one new sequence's positions from `first` on, in pieces."""
        self.forget()
        rows = [(token, position, 0, position >= first) for position, token in enumerate(tokens)]
        for begin in range(0, len(rows), BATCH_ROWS):
            yield self.run(rows[begin : begin + BATCH_ROWS]).copy()
