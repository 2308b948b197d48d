"""Tiny random checkpoints, made by transformers, and ways to read raw logits out of them."""

import copy
import json
import os
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import tokenizers
import torch
import transformers
from bits import logits_of, runner_of, state_use  # noqa: F401  Tests take them from here.

from forerun import SamplingParams
from forerun.training.module import LstmSpeculator

SMOL_135M = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPU = os.environ.get(
    "FORERUN_TEST_GPU"
)  # a device, in place of the emulator and Triton's interpreter
ON_GPU = {"backend": "cuda", "device": GPU or "emulated"}
FUZZ_EXAMPLES = int(os.environ.get("FORERUN_FUZZ", 200))
BOS, EOS = 0, 1
# No size is a multiple of a vector, a block or a panel.
SIZES = {
    "vocab_size": 333,
    "hidden_size": 72,
    "intermediate_size": 107,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 20,
    "max_position_embeddings": 1024,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": None,
}


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **parameters}}


def longrope(pairs, **parameters):
    factors = {
        "short_factor": [1 + 0.05 * pair for pair in range(pairs)],
        "long_factor": [1.5 + pair for pair in range(pairs)],
    }
    return rope("longrope", original_max_position_embeddings=64, **factors, **parameters)


YARN = rope("yarn", factor=16.0, original_max_position_embeddings=64)
LLAMA3 = rope(
    "llama3",
    factor=8.0,
    low_freq_factor=1.0,
    high_freq_factor=4.0,
    original_max_position_embeddings=64,
)
# Each with all that sets it apart from plain Llama, and windows that the tests' tokens go past.
FAMILIES = {
    "llama3": {"kind": "llama", "attention_bias": True, "mlp_bias": True, **LLAMA3},
    "mistral": {"kind": "mistral", "sliding_window": 37},
    "qwen2": {
        "kind": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 41,
        "max_window_layers": 1,
    },
    "qwen3": {"kind": "qwen3", "tie_word_embeddings": True, **YARN},
    "granite": {
        "kind": "granite",
        "embedding_multiplier": 6.0,
        "attention_multiplier": 0.11,
        "residual_multiplier": 0.4,
        "logits_scaling": 1.7,
    },
    "phi3": {
        "kind": "phi3",
        "hidden_size": 120,
        "sliding_window": 270,
        "original_max_position_embeddings": 64,
        **longrope(8, partial_rotary_factor=0.8),
    },
    "gemma3": {
        "kind": "gemma3_text",
        "num_hidden_layers": 7,
        "sliding_window": 19,
        "query_pre_attn_scalar": SIZES["head_dim"],
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 10000.0},
            "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 50000.0},
        },
    },
}
EXPERTS = {"num_local_experts": 7, "num_experts_per_tok": 3}
QWEN_EXPERTS = {"num_experts": 11, "num_experts_per_tok": 4, "moe_intermediate_size": 45}
EXPERT_FAMILIES = {
    "mixtral": {"kind": "mixtral", "sliding_window": 37, **EXPERTS},
    "granitemoe": FAMILIES["granite"] | {"kind": "granitemoe", **EXPERTS},
    "granitemoeshared": {"kind": "granitemoeshared", "shared_intermediate_size": 53, **EXPERTS},
    "qwen2_moe": {"kind": "qwen2_moe", "shared_expert_intermediate_size": 53, **QWEN_EXPERTS},
    "qwen3_moe": {
        "kind": "qwen3_moe",
        "num_hidden_layers": 3,
        "mlp_only_layers": [1],
        "norm_topk_prob": True,
        **QWEN_EXPERTS,
    },
    "gpt_oss": {
        "kind": "gpt_oss",
        "sliding_window": 19,
        **rope("yarn", factor=16.0, original_max_position_embeddings=64, truncate=False),
        **EXPERTS,
    },
}
QWEN3_5 = {
    "kind": "qwen3_5_text",
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 24,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 22,
    "linear_value_head_dim": 38,
}
GEMMA4 = {
    "kind": "gemma4_text",
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 19,
    "global_head_dim": 40,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 3.0,
}
LFM2 = {"kind": "lfm2", "num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
GRANITE4 = FAMILIES["granite"] | {
    "kind": "granitemoehybrid",
    "num_hidden_layers": 3,
    "layer_types": ["mamba", "attention", "mamba"],
    "head_dim": 12,
    "mamba_n_heads": 8,
    "mamba_d_state": 22,
    "shared_intermediate_size": 53,
}
NEMOTRON = {
    "kind": "nemotron_h",
    "num_hidden_layers": 4,
    "hybrid_override_pattern": "M*-M",
    "mamba_num_heads": 6,
    "mamba_head_dim": 38,
    "n_groups": 2,
    "ssm_state_size": 22,
}
HYBRID_FAMILIES = {
    "qwen3_5": QWEN3_5,
    "qwen3_5_moe": QWEN3_5
    | QWEN_EXPERTS
    | {"kind": "qwen3_5_moe_text", "shared_expert_intermediate_size": 53},
    "gemma4 small": GEMMA4
    | {
        "hidden_size_per_layer_input": 14,
        "vocab_size_per_layer_input": SIZES["vocab_size"],
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
    },
    "gemma4 dense": GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "gemma4 moe": GEMMA4
    | {"enable_moe_block": True, "num_experts": 7, "top_k_experts": 3, "moe_intermediate_size": 45},
    "lfm2": LFM2 | {"block_multiple_of": 16},
    "lfm2_moe": LFM2 | QWEN_EXPERTS | {"kind": "lfm2_moe", "num_dense_layers": 1},
    "granite4": GRANITE4 | EXPERTS,
    "granite4 dense": GRANITE4
    | {"num_local_experts": 0, "num_experts_per_tok": 0, "position_embedding_type": "rope"},
    "nemotron_h": NEMOTRON,
    "nemotron_h moe": NEMOTRON
    | {
        "hybrid_override_pattern": "ME*E",
        "n_routed_experts": 7,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 45,
        "moe_shared_expert_intermediate_size": 53,
        "moe_latent_size": 40,
        "routed_scaling_factor": 2.5,
    },
}
QWEN4 = QWEN3_5 | {
    "kind": "qwen4_text",
    "hidden_size": 80,
    "layer_types": ["linear_attention", "full_attention", "full_attention"],
    **rope("default", partial_rotary_factor=0.25),
    "hc_count": 3,
    "hc_lowrank": 21,
    "indexer_n_heads": 3,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 32,
    "indexer_budget": 20,
    "indexer_compress_ratio": 4,
    "output_gate_type": "sigmoid",
}
FLASH_NEXT = (
    QWEN4
    | QWEN_EXPERTS
    | {
        "kind": "qwen4_exp_text",
        "layer_types": ["linear_attention", "linear_attention", "full_attention"],
        "shared_expert_intermediate_size": 53,
        "ple_layer_ids": [2],
        "ple_embed_dim": 192,
        "heads_per_ngram": 3,
        "ngram_vocab_size_base": 500,
        "split_ngram_parts": 4,
    }
)
DEEPSEEK = rope(
    "yarn", factor=16.0, original_max_position_embeddings=64, mscale=0.7, mscale_all_dim=0.7
) | {
    "kind": "deepseek_v3",
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
    "head_dim": 10,
    "qk_rope_head_dim": 10,
    "qk_nope_head_dim": 32,
    "v_head_dim": 64,
    "kv_lora_rank": 96,
    "q_lora_rank": 41,
    "first_k_dense_replace": 1,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "moe_intermediate_size": 45,
}
ALL_FAMILIES = FAMILIES | EXPERT_FAMILIES | HYBRID_FAMILIES
# The kernels in csrc run these too.
NATIVE_FAMILIES = ALL_FAMILIES | {"deepseek": DEEPSEEK, "qwen4": QWEN4}
# Whole blocks of every quantized format.
ROUND_SIZES = {
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_attention_heads": 8,
    "head_dim": 32,
}
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {{ m.content }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)
CORPUS = [
    "the heron stood in the shallows and the otter went under the old stone bridge",
    "then there were three of them at the weir, and the water was over the stones",
    "a user and an assistant talk of rivers, rain, mills, meadows, floods and fishing",
]


def in_round_sizes(name):
    """A family's settings, with whole blocks in each matrix."""
    widths = {key: 64 for key in ALL_FAMILIES[name] if key.endswith("intermediate_size")}
    sizes = ("head_dim", "d_state", "state_size", "latent_size", "per_layer_input")
    widths |= {
        key: 32 for key, value in ALL_FAMILIES[name].items() if key.endswith(sizes) and value
    }
    widths |= {"global_head_dim": 64} if "gemma4" in name else {}
    widths.pop("vocab_size_per_layer_input", None)
    return ALL_FAMILIES[name] | ROUND_SIZES | widths


def public_data(name):
    """A file that is not part of the repository."""
    path = Path(__file__).parents[2] / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"{path} is absent")
    return path


def byte_tokenizer(size=SIZES["vocab_size"], corpus=CORPUS, cuts=True):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(
        add_prefix_space=False, use_regex=cuts
    )
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=["<s>", "</s>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(corpus, trainer)
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", BOS)]
    )
    return tokenizer


def is_centered(model, name):
    """Says whether a norm's weight is stored with 1 taken off."""
    kind = type(model).__name__
    if kind.startswith("MuseGlimmer"):
        return "layernorm" in name
    centered = "Gemma2", "Gemma3", "Qwen3_5", "Qwen3Next", "Qwen4"
    return kind.startswith(centered) and "linear_attn" not in name


def randomize(model, seed):
    """Norms and biases too, which transformers leaves at values that would hide a fault."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        buffers = [each for each in model.named_buffers() if each[0].endswith(("bias", "scalar"))]
        for name, parameter in [*model.named_parameters(), *buffers]:
            noise = torch.randn(parameter.shape, generator=generator)
            if name.endswith("A_log"):  # Some heads then remember for long.
                parameter.copy_(noise * 2 - 2)
            elif name.endswith(("scalar", "scale")):
                parameter.copy_(noise * 0.2 + 1)
            elif name.endswith(("q_norm.weight", "k_norm.weight")) and "Gemma4" in str(type(model)):
                parameter.copy_(noise * 0.1 + 0.45)  # Nothing else scales its attention.
            elif "gate_up_proj_bias" in name:  # Some values then meet gpt-oss's limit.
                parameter.copy_(noise * 3)
            elif parameter.ndim > 2:
                parameter.copy_(noise / (parameter[0].numel() ** 0.25))
            elif parameter.ndim > 1:
                parameter.copy_(noise * 1.5 / parameter.shape[1] ** 0.5)
            else:
                parameter.copy_(noise * 0.2 + ("norm" in name and not is_centered(model, name)))
    return model


def save_tokenizer(folder):
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def needs_new_transformers():
    """The lowest version that users may have cannot make every checkpoint of the tests."""
    pytest.importorskip("transformers", minversion="5.27")


def make_checkpoint(folder, kind="llama", seed=0, dtype=torch.float32, shard="1GB", **settings):
    if kind.startswith(("phi3", "granitemoe")) or kind not in transformers.CONFIG_MAPPING:
        needs_new_transformers()
    config = transformers.AutoConfig.for_model(kind, **copy.deepcopy(SIZES | settings))
    model = randomize(transformers.AutoModelForCausalLM.from_config(config), seed)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    save_tokenizer(folder)
    return folder


def make_wrapped(folder, kind, vision, outer=None, **settings):
    """A checkpoint of a family that holds its text model beside an image encoder."""
    needs_new_transformers()
    parts = {"text_config": copy.deepcopy(SIZES | settings), "vision_config": dict(vision)}
    config = transformers.AutoConfig.for_model(kind, **parts, **outer or {})
    model = transformers.AutoModelForImageTextToText.from_config(config)
    randomize(model, 0).save_pretrained(folder)
    save_tokenizer(folder)
    return folder


def make_speculator(folder):
    """A random one for the default sizes. Its shortlist is every third token."""
    torch.manual_seed(0)
    table = torch.randn(SIZES["vocab_size"], SIZES["hidden_size"])
    model = LstmSpeculator(table, table, torch.arange(0, len(table), 3), width=40, steps=3)
    folder.mkdir(exist_ok=True)
    tensors = {n: t.float() if t.is_floating_point() else t for n, t in model.tensors().items()}
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(model.config()))
    return folder


def copy_checkpoint(source, target, drop=(), **settings):
    """With these keys of config.json dropped or changed."""
    shutil.copytree(source, target)
    config = json.loads((target / "config.json").read_text())
    kept = {key: value for key, value in config.items() if key not in drop}
    (target / "config.json").write_text(json.dumps(kept | settings))
    return target


def random_tokens(length, seed=0, vocabulary=SIZES["vocab_size"]):
    return random.Random(seed).choices(range(2, vocabulary), k=length)


def ids(tokens):
    return {"prompt_token_ids": list(tokens)}


def greedy(max_tokens, **fields):
    return SamplingParams(temperature=0, max_tokens=max_tokens, **{"ignore_eos": True} | fields)


def reference_model(folder):
    options = {"dtype": torch.float32, "experts_implementation": "eager"}  # for any sizes
    config = json.loads((Path(folder) / "config.json").read_text())
    if config.get("attn_logit_softcapping"):  # Its other kinds of attention may drop the cap.
        options["attn_implementation"] = "eager"
    if config.get("model_type") in ("mistral3", "muse_glimmer", "qwen3_vl", "qwen3_vl_moe"):
        return transformers.AutoModelForImageTextToText.from_pretrained(folder, **options).eval()
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options).eval()


def reference_logits(folder, tokens):
    with torch.inference_mode():
        return reference_model(folder)(torch.tensor([tokens])).logits[0].numpy()


class HalfCache(torch.overrides.TorchFunctionMode):
    """Has transformers round keys and values to float16, as our cache does."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.nn.functional.scaled_dot_product_attention:
            args = args[0], *(each.half().float() for each in args[1:3]), *args[3:]
        return function(*args, **kwargs or {})


def distance(found, expected):
    """The root of the mean square, over that of `expected`."""
    return float(np.sqrt(np.mean((found - expected) ** 2) / np.mean(expected**2)))


def worst_row(found, expected, rows=slice(None)):
    """The largest distance among the rows."""
    return max(map(distance, found[rows], expected[rows]))


def decided_rows(folder, tokens, margin=2e-3):
    """Says of each row that transformers' routers have no near-tie there, at which any rounding
    would send it to another expert. The `margin` is a share of the spread of a router's scores.
    """
    gaps = [np.ones(len(tokens))]

    class Watching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            kwargs = kwargs or {}
            if function in (torch.topk, torch.Tensor.topk):
                count = kwargs.get("k") or args[1]
                if args[0].ndim == 2 and count < args[0].shape[1]:
                    scores = args[0].sort(descending=True).values.numpy()
                    gaps.append((scores[:, count - 1] - scores[:, count]) / scores.std(1))
            return function(*args, **kwargs)

    with Watching():
        reference_logits(folder, tokens)
    return np.min(gaps, 0) > margin


def assert_near_though_rounded(found, expected, folder, tokens, usual):
    """For activations in 8 bits: most rows are within `usual`, and none is far off but at a tie."""
    assert np.median(list(map(distance, found, expected))) < usual
    rows = decided_rows(folder, tokens, margin=3 * usual)
    assert rows.sum() > 5 and worst_row(found, expected, rows) < 5 * usual


def same_bits(first, second):
    return np.isfinite(first).all() and first.tobytes() == second.tobytes()


def answers(results):
    """All that exactness covers. Logprobs are doubles, which `==` compares to the bit."""
    return [
        (
            result.prompt_logprobs,
            [
                (o.token_ids, o.text, o.logprobs, o.cumulative_logprob, o.finish_reason)
                for o in result.outputs
            ],
        )
        for result in results
    ]


def metrics_of(llm):
    return {metric.name.removeprefix("forerun:"): metric.value for metric in llm.get_metrics()}


def is_idle(llm):
    metrics = metrics_of(llm)
    busy = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
    return not any(metrics[name] for name in busy)
