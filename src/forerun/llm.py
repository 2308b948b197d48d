"""The Python API."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from forerun.config.devices import AttentionConfig, CompilationConfig, kernel_settings
from forerun.config.engine import EngineConfig
from forerun.config.speculative import SpeculativeConfig
from forerun.config.vllm_arguments import CALL_ARGUMENTS, check_vllm_arguments
from forerun.engine import driver
from forerun.engine.beam_search import beam_search
from forerun.engine.loaded import Loaded, load
from forerun.engine.request import Prompt
from forerun.outputs import BeamSearchOutput, Metric, RequestOutput
from forerun.sampling.params import BeamSearchParams, SamplingParams
from forerun.text.chat_template import Message, is_batch
from forerun.text.content_format import in_content_format
from forerun.text.tokenizer import Tokenizer

PromptInput = str | Mapping[str, Any]
ParamsInput = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """A loaded model. docs/api.md describes the arguments, which are vLLM's where it has them."""

    def __init__(
        self,
        model: str | Path,
        *,
        tokenizer: str | Path | None = None,
        revision: str | None = None,
        chat_template: str | Path | None = None,
        seed: int | None = 0,
        dtype: Any = "auto",
        quantization: str | None = None,
        load_format: str | None = None,
        max_model_len: int | None = None,
        max_num_seqs: int | None = None,
        max_num_batched_tokens: int | None = None,
        block_size: int | None = None,
        num_gpu_blocks_override: int | None = None,
        kv_cache_memory_bytes: int | None = None,
        enable_prefix_caching: bool | None = None,
        generation_config: str | None = None,
        speculative_config: Mapping[str, Any] | None = None,
        tensor_parallel_size: int | None = None,
        backend: str | None = None,
        device: Any = None,
        gpu_memory_utilization: float | None = None,
        enforce_eager: bool | None = None,
        compilation_config: CompilationConfig | Mapping[str, Any] | int | None = None,
        attention_config: AttentionConfig | Mapping[str, Any] | None = None,
        attention_backend: str | None = None,
        num_threads: int | None = None,
        dump_plan: str | Path | None = None,
        download_dir: str | Path | None = None,
        hf_token: str | bool | None = None,
        **vllm_arguments: Any,
    ) -> None:
        check_vllm_arguments(vllm_arguments)
        config = EngineConfig.of(
            seed=seed,
            dtype=dtype,
            quantization=quantization,
            load_format=load_format,
            max_model_len=max_model_len,
            max_num_seqs=max_num_seqs,
            max_num_batched_tokens=max_num_batched_tokens,
            block_size=block_size,
            num_gpu_blocks_override=num_gpu_blocks_override,
            kv_cache_memory_bytes=kv_cache_memory_bytes,
            enable_prefix_caching=enable_prefix_caching,
            generation_config=generation_config,
            tensor_parallel_size=tensor_parallel_size,
            backend=backend,
            device=device,
            gpu_memory_utilization=gpu_memory_utilization,
            enforce_eager=enforce_eager,
            **kernel_settings(compilation_config, attention_config, attention_backend),
            num_threads=num_threads,
            dump_plan=dump_plan,
            download_dir=download_dir,
            hf_token=hf_token,
        )
        speculative = SpeculativeConfig.of(speculative_config)
        self._loaded: Loaded | None = load(
            model, tokenizer, revision, chat_template, config, speculative
        )

    def generate(
        self,
        prompts: PromptInput | Iterable[PromptInput],
        sampling_params: ParamsInput = None,
        *,
        use_tqdm: bool = True,
        **vllm_arguments: Any,
    ) -> list[RequestOutput]:
        """Completes the prompts in one batch. Results are in the prompts' order."""
        check_vllm_arguments(vllm_arguments, CALL_ARGUMENTS)
        return self._run(self._prompts(prompts), sampling_params, use_tqdm)

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: ParamsInput = None,
        use_tqdm: bool = True,
        *,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        chat_template_content_format: str = "auto",
        **vllm_arguments: Any,
    ) -> list[RequestOutput]:
        """Answers one conversation, or a list of them."""
        check_vllm_arguments(vllm_arguments, CALL_ARGUMENTS)
        prompts = [
            self._chat_prompt(
                conversation,
                chat_template=chat_template,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                tools=tools,
                chat_template_kwargs=chat_template_kwargs,
                chat_template_content_format=chat_template_content_format,
            )
            for conversation in (messages if is_batch(messages) else [messages])
        ]
        return self._run(prompts, sampling_params, use_tqdm)

    def stream(
        self,
        prompt: PromptInput | Sequence[Message],
        sampling_params: SamplingParams | None = None,
        **chat_options: Any,
    ) -> Iterator[RequestOutput]:
        """Yields what is new as it comes, for one prompt or one conversation (with `chat`'s
        options). The pieces join to the unstreamed result. Closing the iterator ends the request.
        """
        engine, intake, _ = self._parts
        if isinstance(prompt, list | tuple):
            prepared = self._chat_prompt(prompt, **chat_options)
        elif chat_options:
            raise TypeError(f"{next(iter(chat_options))} needs a conversation, not a plain prompt")
        else:
            prepared = intake.prompt(prompt)
        params = self.get_default_sampling_params() if sampling_params is None else sampling_params
        return driver.stream(engine, intake.request(prepared, params))

    def beam_search(
        self,
        prompts: PromptInput | Iterable[PromptInput],
        params: BeamSearchParams,
        *,
        use_tqdm: bool = False,
        **vllm_arguments: Any,
    ) -> list[BeamSearchOutput]:
        check_vllm_arguments(vllm_arguments, CALL_ARGUMENTS)
        if not isinstance(params, BeamSearchParams):
            raise ValueError(f"params must be a BeamSearchParams, got {params!r:.80}")
        return beam_search(*self._parts, self._prompts(prompts), params, bool(use_tqdm))

    def get_tokenizer(self) -> Tokenizer:
        return self._parts.tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """What a call without sampling_params uses: the model's generation_config.json."""
        return SamplingParams(**self._parts.intake.model_defaults)

    def reset_prefix_cache(self) -> bool:
        self._parts.engine.reset_prefix_cache()
        return True

    def get_metrics(self) -> list[Metric]:
        values = self._parts.engine.metrics()
        return [Metric(f"forerun:{name}", value) for name, value in values.items()]

    def close(self) -> None:
        """Frees the weights, cache and threads, once any open stream has ended."""
        self._loaded = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def _parts(self) -> Loaded:
        if self._loaded is None:
            raise RuntimeError("this LLM is closed")
        return self._loaded

    def _prompts(self, given: PromptInput | Iterable[PromptInput]) -> list[Prompt]:
        is_one = isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable)
        return [self._parts.intake.prompt(each) for each in ([given] if is_one else given)]

    def _chat_prompt(
        self,
        conversation: Any,
        *,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        chat_template_content_format: str = "auto",
    ) -> Prompt:
        conversation = in_content_format(conversation, chat_template_content_format)
        tokenizer = self.get_tokenizer()
        options = {
            "chat_template": chat_template,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "tools": tools,
            **(chat_template_kwargs or {}),
        }
        text = tokenizer.render_chat(conversation, **options)
        return Prompt(text, tokenizer.encode_chat(text))

    def _run(
        self, prompts: list[Prompt], given: ParamsInput, progress: bool
    ) -> list[RequestOutput]:
        engine, intake, _ = self._parts
        if not isinstance(given, Sequence):
            given = [self.get_default_sampling_params() if given is None else given] * len(prompts)
        if len(given) != len(prompts):
            raise ValueError(f"there are {len(prompts)} prompts but {len(given)} sampling_params")
        requests = []
        for index, (prompt, params) in enumerate(zip(prompts, given, strict=True)):
            try:
                requests.append(intake.request(prompt, params))
            except ValueError as error:
                raise ValueError(
                    f"prompt {index}: {error}" if len(prompts) > 1 else str(error)
                ) from None
        return driver.run_to_end(engine, requests, bool(progress))
