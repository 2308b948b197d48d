"""Puts Forerun and its peers behind one interface for the benchmark. Times are in seconds."""

import time
from collections.abc import Sequence
from contextlib import closing
from copy import deepcopy
from pathlib import Path
from typing import Any, Protocol

from forerun.backends.platform import pytorch
from forerun.engine import Prompt
from forerun.evaluation.llama_cpp import BATCH_ROWS, Handle, LlamaCpp, library
from forerun.evaluation.reference import Reference
from forerun.llm import LLM, client_of, engine_of
from forerun.sampling.params import SamplingParams

START_CONTEXT = 512  # llama.cpp takes all of its cache's memory at once.
# Which of these is the faster depends on the work: on a CPU, flash attention reads a prompt sooner,
# but decodes more slowly after a long one.
ATTENTION_SETTINGS = {"flash attention on": True, "flash attention off": False}


class Contender(Protocol):
    """A Contender is an engine whose prefill and decoding the benchmark times."""

    description: str
    has_our_formats: bool  # and so the same limits
    # This is Python code that loads the model in a new process, and gives a token for `PROMPT`.
    start_script: str | None

    def prefill(self, tokens: list[int]) -> float: ...

    def decode(self, prompts: Sequence[list[int]], steps: int) -> float:
        """Returns the time of `steps` greedy steps on all the prompts at once. Reading the prompts
        is not timed, and need not be done twice.
        """


class Forerun:
    """Times Forerun through its Python API."""

    has_our_formats = True

    def __init__(self, llm: LLM, arguments: dict[str, Any]) -> None:
        """Wraps a loaded `llm`. `arguments` are those that it was made with."""
        self._llm, label = llm, engine_of(llm).runner.platform.label
        self.description = f"{label}, through the Python API, text included"
        self.python_share: float | None = None  # of the last decoding, on the cpu backend
        context = min(START_CONTEXT, engine_of(llm).max_model_len)
        self.start_script: str | None = (
            f"from forerun import LLM, SamplingParams\n"
            f"llm = LLM(**{arguments | {'max_model_len': context}!r})\n"
            "params = SamplingParams(temperature=0, max_tokens=1)\n"
            "llm.generate({'prompt_token_ids': PROMPT}, params)"
        )

    def prefill(self, tokens: list[int]) -> float:
        """Returns the time to the first token. `tokens` must be new to the prefix cache."""
        params = SamplingParams(temperature=0, max_tokens=1)
        result = self._llm.generate({"prompt_token_ids": tokens}, params, use_tqdm=False)[0]
        return result.metrics.first_token_latency

    def decode(self, prompts: Sequence[list[int]], steps: int) -> float:
        inputs, backend = engine_of(self._llm).inputs, engine_of(self._llm).runner.backend
        # Some may have begun while others' prompts are read, so all get room to spare.
        params = SamplingParams(temperature=0, max_tokens=None, ignore_eos=True)
        requests = [inputs.request(Prompt(None, p), params, is_streamed=True) for p in prompts]
        with closing(client_of(self._llm).stream(requests)) as batches:
            unstarted = set(requests)
            while unstarted:
                unstarted -= {update.request for update in next(batches)}
            native_before = backend.native_seconds
            began, made = time.perf_counter(), 0  # A multi-step makes several tokens for each.
            while made < steps * len(prompts):
                updates = next(batches, [])
                if len(updates) < len(prompts):
                    raise ValueError(
                        f"the engine's limits do not let {len(prompts)} sequences run at once"
                    )
                made += sum(len(update.output.outputs[0].token_ids) for update in updates)
            seconds = time.perf_counter() - began
        if backend.native_seconds:
            self.python_share = 1 - (backend.native_seconds - native_before) / seconds
        return seconds * steps * len(prompts) / made


class LlamaCppPeer:
    """Times llama.cpp in one attention setting."""

    has_our_formats = True

    @classmethod
    def in_each_setting(cls, path: Path, threads: int) -> dict[str, "LlamaCppPeer"]:
        """Returns a peer for each attention setting. They share one copy of the weights."""
        model = LlamaCpp.load(path)
        settings = ATTENTION_SETTINGS.items()
        return {name: cls(path, model, threads, is_flash) for name, is_flash in settings}

    def __init__(self, path: Path, model: Handle, threads: int, flash_attention: bool) -> None:
        self._model, self._threads, self._flash_attention = model, threads, flash_attention
        self._contexts: dict[tuple[int, ...], LlamaCpp] = {}
        self._first_tokens: dict[LlamaCpp, list[int]] = {}
        features = library().llama_print_system_info().decode()
        self.description = f"{library().__version__} of llama-cpp-python; {features.strip(' |')}"
        self.start_script: str | None = (
            "import llama_cpp\n"
            f"model = llama_cpp.Llama({str(path)!r}, n_ctx={START_CONTEXT}, n_threads={threads}, "
            f"n_threads_batch={threads}, flash_attn={flash_attention}, verbose=False)\n"
            "next(model.generate(PROMPT, temp=0))"
        )

    def _context(self, sequences: int, prompt_tokens: int, steps: int) -> LlamaCpp:
        """Returns a context of just the right size for this kind of work."""
        shape, room = (sequences, prompt_tokens, steps), prompt_tokens + steps + 1
        if shape not in self._contexts:
            is_flash = self._flash_attention
            self._contexts[shape] = LlamaCpp(self._model, self._threads, room, sequences, is_flash)
        return self._contexts[shape]

    def prefill(self, tokens: list[int]) -> float:
        context = self._context(1, len(tokens), 0)
        context.forget()
        began = time.perf_counter()
        self._read(context, tokens, 0)
        return time.perf_counter() - began

    def decode(self, prompts: Sequence[list[int]], steps: int) -> float:
        length = len(prompts[0])
        context = self._context(len(prompts), length, steps)
        if not context.forget(length) or context not in self._first_tokens:
            self._first_tokens[context] = [self._read(context, p, i) for i, p in enumerate(prompts)]
        tokens, began = self._first_tokens[context], time.perf_counter()
        for position in range(length, length + steps):
            rows = [(token, position, sequence, True) for sequence, token in enumerate(tokens)]
            tokens = context.run(rows).argmax(axis=1).tolist()
        return time.perf_counter() - began

    @staticmethod
    def _read(context: LlamaCpp, tokens: list[int], sequence: int) -> int:
        rows = [(token, at, sequence, at + 1 == len(tokens)) for at, token in enumerate(tokens)]
        for first in range(0, len(rows), BATCH_ROWS):
            logits = context.run(rows[first : first + BATCH_ROWS])
        return int(logits.argmax())


class TransformersPeer:
    """Times transformers on the same weights and device."""

    def __init__(self, llm: LLM) -> None:
        runner = engine_of(llm).runner
        self._device, dtype = pytorch().checked_device(runner.platform.device or "cpu"), "float32"
        if not runner.platform.is_on_host and runner.model.format_name != "float32":
            dtype = "float16" if runner.model.format_name == "float16" else "bfloat16"
        self._model = Reference(runner, dtype, self._device).model
        import torch

        torch.set_num_threads(runner.num_threads)
        self.has_our_formats = runner.model.format_name == dtype
        self.description = f"{dtype}, on {self._device} with PyTorch {torch.__version__}"
        self._caches: dict[tuple[int, int], tuple[Any, Any]] = {}
        self.start_script: str | None = None
        if (
            (folder := runner.model.checkpoint.path).is_dir()
            and not runner.model.is_dummy
            and runner.platform.is_on_host
        ):
            self.start_script = (
                f"import torch, transformers\ntorch.set_num_threads({runner.num_threads})\n"
                f"model = transformers.AutoModelForCausalLM.from_pretrained({str(folder)!r}, "
                "dtype=torch.float32)\n"
                "model.generate(torch.tensor([PROMPT]), max_new_tokens=1, do_sample=False)"
            )

    def _step(self, tokens: Any, cache: Any = None) -> tuple[Any, Any]:
        import torch

        with torch.inference_mode():
            ids = torch.as_tensor(tokens, device=self._device)
            result = self._model(ids, past_key_values=cache, logits_to_keep=1)
        return result.logits.argmax(dim=2).cpu(), result.past_key_values

    def prefill(self, tokens: list[int]) -> float:
        began = time.perf_counter()
        self._step([tokens])
        return time.perf_counter() - began

    def decode(self, prompts: Sequence[list[int]], steps: int) -> float:
        shape = len(prompts), len(prompts[0])
        if shape not in self._caches:
            self._caches[shape] = self._step(prompts)
        tokens, cache = deepcopy(self._caches[shape])
        began = time.perf_counter()
        for _ in range(steps):
            tokens, cache = self._step(tokens, cache)
        return time.perf_counter() - began
