"""Runs llama.cpp through its C interface, as a peer to measure and test against."""

import ctypes
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.errors import import_extra
from forerun.llm import LLM, engine_of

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


def exported(llm: LLM, path: Path) -> Path:
    """Writes the weights that `llm` runs to a GGUF file, and returns its path."""
    from forerun.export.gguf_file import write_gguf
    from forerun.export.vocabulary import tokenizer_metadata

    runner, tokenizer = engine_of(llm).runner, llm.get_tokenizer()
    model = runner.model
    metadata = tokenizer_metadata(tokenizer, model.checkpoint.path, model)
    write_gguf(model, model.format_name, metadata, path, runner.num_threads)
    return path


def quantize(source: Path, target: Path, kind: str) -> Path:
    """Quantizes a GGUF file with llama.cpp's quantizer. `kind` is a name such as Q4_K_M."""
    api = library()
    params = api.llama_model_quantize_default_params()
    params.ftype = getattr(api, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if api.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(params)):
        raise ValueError(f"llama.cpp could not quantize {source}")
    return target


class Handle:
    """Frees what it points to, when nothing uses it any more."""

    def __init__(self, pointer: Any, free: Callable[[Any], None]) -> None:
        self.pointer = pointer
        weakref.finalize(self, free, pointer).atexit = False


class LlamaCpp:
    """Holds a llama.cpp context with the library's default settings, as its own benchmark does."""

    @staticmethod
    def load(path: Path) -> Handle:
        api = library()
        model = api.llama_model_load_from_file(bytes(path), api.llama_model_default_params())
        if not model:
            raise ValueError(f"llama.cpp cannot load {path}")
        return Handle(model, api.llama_model_free)

    def __init__(
        self,
        model: Handle,
        threads: int,
        context: int,
        sequences: int = 1,
        flash_attention: bool = True,
        cache_type: str = "F16",
    ) -> None:
        """Makes a context that has room for `context` tokens in each sequence."""
        self._api = api = library()
        self._sequences = range(sequences)
        params = api.llama_context_default_params()
        params.n_ctx, params.n_seq_max = (context + -context % 256) * sequences, sequences
        params.n_threads = params.n_threads_batch = threads
        params.n_batch = BATCH_ROWS
        params.type_k = params.type_v = getattr(api, f"GGML_TYPE_{cache_type}")
        setting = "ENABLED" if flash_attention else "DISABLED"
        params.flash_attn_type = getattr(api, f"LLAMA_FLASH_ATTN_TYPE_{setting}")
        self._context = api.llama_init_from_model(model.pointer, params)
        if not self._context:
            raise ValueError(f"llama.cpp cannot make a context of {params.n_ctx} tokens")
        self._batch = api.llama_batch_init(BATCH_ROWS, 0, 1)
        # A tuple lets go of its last item first, so the model outlives the context.
        batch = Handle(self._batch, api.llama_batch_free)
        self._owned = model, Handle(self._context, api.llama_free), batch
        self.vocabulary: int = api.llama_vocab_n_tokens(api.llama_model_get_vocab(model.pointer))

    def forget(self, from_position: int = 0) -> bool:
        """Forgets the later tokens, and says whether it kept the others, as a hybrid cannot."""
        memory = self._api.llama_get_memory(self._context)
        cut = (self._api.llama_memory_seq_rm(memory, s, from_position, -1) for s in self._sequences)
        if from_position and all(cut):
            return True
        self._api.llama_memory_clear(memory, False)
        return False

    def run(self, rows: Sequence[tuple[int, int, int, bool]]) -> NDArray[np.float32]:
        """Runs a batch, and returns the logits that are wanted.

        A row is (token, position, sequence, whether its logits are wanted).
        """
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
        """Yields, in pieces, the logits of one new sequence's positions from `first` on."""
        self.forget()
        rows = [(token, position, 0, position >= first) for position, token in enumerate(tokens)]
        for begin in range(0, len(rows), BATCH_ROWS):
            yield self.run(rows[begin : begin + BATCH_ROWS]).copy()
