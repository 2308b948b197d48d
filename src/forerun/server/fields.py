"""Decides on each field of a request that its route does not read.

The lists come from the sources of OpenAI's and Anthropic's clients, llama-server, vLLM and Ollama.
A field is either known to be harmless, or refused by name unless its value asks for nothing.
"""

from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from forerun.errors import logger

MOST_LOGGED_NAMES = 8


class Unsupported(NamedTuple):
    """Describes a field that would change the answer."""

    advice: str = "Forerun has no such feature"
    neutral: tuple[object, ...] = (False, "", [], {})  # the values at which it does nothing


def each_of(names: str, refusal: Unsupported = Unsupported()) -> dict[str, Unsupported]:  # noqa: B008
    return dict.fromkeys(names.split(), refusal)


def only(*neutral: object) -> Unsupported:
    return Unsupported(f"it can only be {neutral[0]!r}", neutral)


_HARMLESS = {
    "accounts and tracing": """
        user metadata store service_tier safety_identifier client_metadata access_programs
        storage_routing request_id session_id priority billing_policy user_profile_id workspace_id
        inference_geo diagnostics betas fallbacks fallback_credit_token server_timeout_minutes""",
    "caches and speed": """
        prompt_cache_key prompt_cache_options prompt_cache_retention cache_control prediction speed
        cache_prompt n_cache_reuse id_slot backend_sampling speculative.n_max speculative.n_min
        speculative.p_min speculative.type speculative.ngram_size_n speculative.ngram_size_m
        speculative.ngram_min_hits kv_transfer_params ec_transfer_params guided_decoding_backend
        keep_alive numa num_batch num_gpu main_gpu low_vram f16_kv use_mmap use_mlock num_thread
        draft_num_predict""",
    "further reports, and the pace of a stream": """
        stream_options stream_interval sse_ping_interval verbose timings_per_token return_progress
        return_tokens return_token_ids return_token_offsets return_prompt_text return_mm_kwargs
        return_weight_versions mm_payload routed_experts_prompt_start enable_response_messages
        response_fields reasoning_control logprobs top_logprobs n_probs""",
    # Here the model gets the whole prompt, or the client gets an error.
    "what to drop from a long prompt": """
        context_management num_ctx n_keep num_keep n_discard shift truncate truncation_side""",
    "settings of features that are refused or absent": """
        length_penalty early_stopping mirostat_tau mirostat_eta dynatemp_exponent xtc_threshold
        dry_base dry_allowed_length dry_penalty_last_n dry_sequence_breakers adaptive_target
        adaptive_decay grammar_triggers background_options max_tool_calls image tool_choice
        parallel_tool_calls spaces_between_special_tokens""",
    "hints that only one provider's models know": "verbosity",
}
HARMLESS = frozenset(" ".join(_HARMLESS.values()).split())

_USUAL_SAMPLERS = "penalties;dry;top_n_sigma;top_k;typ_p;top_p;min_p;xtc;temperature"
_STATELESS = "this server stores nothing, so send the whole history"
STATELESS = Unsupported(_STATELESS)

# These would change a prompt's tokens.
PROMPT_FIELDS = {
    **each_of(
        "chat_template template",
        Unsupported("a request cannot set it; start the server with --chat-template"),
    ),
    **each_of("system instructions", Unsupported("send a system message")),
    **each_of("images", Unsupported("send each image as a part of a message")),
    **each_of(
        """documents prompt_embeds truncate_prompt_tokens mm_processor_kwargs media_io_kwargs raw
        suffix input_prefix input_suffix input_extra"""
    ),
    "functions": Unsupported("use tools"),
    "parse_special": only(True),
}
GENERATION_FIELDS = {
    **PROMPT_FIELDS,
    # OpenAI's and Anthropic's
    **each_of("audio moderation web_search_options mcp_servers container compaction"),
    **each_of("previous_response_id conversation background thread context", STATELESS),
    "resumption": Unsupported(_STATELESS, ({"type": "disabled"},)),
    "function_call": Unsupported("use tool_choice", ("none", "auto")),
    "modalities": only(["text"]),
    # vLLM's
    **each_of(
        "guided_json guided_regex guided_choice guided_grammar structural_tag",
        Unsupported("use structured_outputs"),
    ),
    **each_of(
        """logits_processors use_beam_search watermarking repetition_detection vllm_xargs
        logprob_token_ids return_tokens_as_token_ids previous_input_messages"""
    ),
    **each_of(
        "lora lora_request",
        Unsupported("serve the adapter with --lora-modules, and name it as the model"),
    ),
    # llama-server's and Ollama's
    **each_of(
        """grammar_lazy preserved_tokens post_sampling_probs n_indent reasoning_budget_message
        reasoning_budget_start_tag reasoning_budget_end_tag reasoning_budget_end_tags"""
    ),
    **each_of("typical_p tfs_z", only(1)),
    **each_of("mirostat dry_multiplier xtc_probability dynatemp_range top_a", only(0)),
    **each_of("top_n_sigma t_max_predict_ms", only(-1, 0)),
    "min_keep": only(0, 1),
    "penalize_newline": only(True),
    "reasoning_format": only("auto", "deepseek", "parsed"),
    "samplers": Unsupported(
        "the order of samplers is fixed",
        (_USUAL_SAMPLERS, _USUAL_SAMPLERS.split(";"), "edskypmxt", "", []),
    ),
    # Other routes read these.
    **each_of(
        "tools response_format echo add_special_tokens continue_final_message",
        Unsupported("this route does not take it"),
    ),
    "add_generation_prompt": only(True),
    "best_of": only(1),
}
POOLING_FIELDS = {
    **each_of("messages", Unsupported("send texts")),
    **each_of("instruction chat_template chat_template_kwargs rank_fields max_chunks_per_doc"),
    **each_of("mm_processor_kwargs media_io_kwargs"),
    **each_of("lora", GENERATION_FIELDS["lora"]),
    "normalize": Unsupported("use use_activation", ()),
    "embd_normalize": Unsupported("use use_activation", (2,)),
    "add_special_tokens": only(True),
    "truncation_side": only("right"),
    "padding": only("do_not_pad", False),
    "embed_dtype": only("float32"),
    "endianness": only("little", "native"),
}


def check_unread(
    fields: Mapping[str, Any], unsupported: Mapping[str, Unsupported], harmless: Collection[str]
) -> None:
    """Raises for a field that would change the answer. A field that none of those servers knows
    is ignored, as they ignore it, and the log names it.
    """
    for name, refusal in unsupported.items():
        if fields.get(name) not in (None, *refusal.neutral):
            raise ValueError(f"{name} is not supported: {refusal.advice}")
    log_ignored("unknown fields", (n for n in fields if n not in unsupported and n not in harmless))


def log_ignored(what: str, names: Iterable[str]) -> None:
    """Logs a few of the names, unless the same ones came lately."""
    if shown := sorted({f"{name!a:.60}" for name in names})[:MOST_LOGGED_NAMES]:
        _log_once(f"a request has {what}, which are ignored: {', '.join(shown)}")


@lru_cache(maxsize=256)
def _log_once(message: str) -> None:
    logger.warning("%s", message)
