"""Jobs whose results a release has written, and their models, which no library's version changes.

To store another release's results, run this file with that release's Python, and name a folder
in tests/batch.
"""

import json
import sys
import tempfile
from pathlib import Path

import gguf
import numpy as np
import tokenizers
from safetensors.numpy import save_file

from forerun.cli.main import main

ROWS = ["a", {"id": "b", "messages": [{"role": "user", "content": "b"}]}, "c"]
TEXTS = ["a", {"id": "b", "text": "b"}, "c"]
STORED_ROWS = 2
TEMPLATE = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}[assistant]"
TOKENS = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "ab", "</s>"]
WIDTH = 32
NORMS = {"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm"}
MATRICES = {f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"}
MATRICES |= {"self_attn.o_proj": "attn_output"}
MATRICES |= {f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")}
# Each tensor has a name in a folder, a name in a GGUF file, and a shape.
TENSORS = [
    ("model.embed_tokens", "token_embd", (len(TOKENS), WIDTH)),
    ("model.norm", "output_norm", (WIDTH,)),
    *((f"model.layers.0.{a}", f"blk.0.{b}", (WIDTH,)) for a, b in NORMS.items()),
    *((f"model.layers.0.{a}", f"blk.0.{b}", (WIDTH, WIDTH)) for a, b in MATRICES.items()),
]


def values(*shape):
    return (np.arange(np.prod(shape), dtype="f").reshape(shape) % 37 - 18) / 64


def write_json(folder, **files):
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))


def folder_model(place):
    (folder := place / "model").mkdir()
    vocabulary = {token: index for index, token in enumerate(TOKENS)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("a", "b")]))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["</s>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    tensors = {f"{name}.weight": values(*shape) for name, _, shape in TENSORS}
    save_file(tensors, folder / "model.safetensors")
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
    config |= {"vocab_size": len(TOKENS), "hidden_size": WIDTH, "intermediate_size": WIDTH}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 128}
    write_json(
        folder,
        config=config | {"tie_word_embeddings": True},
        tokenizer_config={"eos_token": "</s>", "chat_template": TEMPLATE},
        generation_config={"top_k": 5, "max_new_tokens": 4, "presence_penalty": 0.5},
    )
    return folder


def adapter(place):
    (folder := place / "adapter").mkdir()
    module = "base_model.model.model.layers.0.self_attn.q_proj"
    tensors = {f"{module}.lora_A.weight": values(2, WIDTH)}
    tensors |= {f"{module}.lora_B.weight": values(WIDTH, 2)}
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 4, "target_modules": ["q_proj"]}
    base = {"base_model_name_or_path": str(folder_model(place))}
    write_json(folder, adapter_config=config | base)
    return folder


def embedder(place):
    folder = folder_model(place)
    (folder / "1_Pooling").mkdir()
    paths = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    modules = [{"path": p, "type": f"sentence_transformers.models.{k}"} for k, p in paths.items()]
    write_json(folder, modules=modules, sentence_bert_config={"max_seq_length": 64})
    write_json(folder / "1_Pooling", config={"pooling_mode_mean_tokens": True})
    return folder


def gguf_model(place):
    writer = gguf.GGUFWriter(place / "model.gguf", "llama")
    sizes = {"context_length": 128, "block_count": 1, "attention.head_count": 2}
    for key, size in (sizes | {"embedding_length": WIDTH, "feed_forward_length": WIDTH}).items():
        writer.add_uint32(f"llama.{key}", size)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list(TOKENS)
    writer.add_token_types([1] * (len(TOKENS) - 1) + [3])
    writer.add_token_merges(["a b"])
    writer.add_eos_token_id(len(TOKENS) - 1)
    writer.add_chat_template(TEMPLATE)
    for _, name, shape in TENSORS:
        writer.add_tensor(f"{name}.weight", values(*shape))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return place / "model.gguf"


# Each job has a command, the maker of its model, its rows and its flags.
JOBS = {
    "folder": ("generate", folder_model, ROWS, ["-q", "q8_0", "--kv-cache-dtype", "int8"]),
    "adapter": ("generate", adapter, ROWS, ["--system", "be brief"]),
    "gguf": ("generate", gguf_model, ROWS, ["--max-model-len", "64"]),
    "embedding": ("embed", embedder, TEXTS, []),
}


def run(name, model, count, output, *more_flags):
    """Runs a job on its first rows, and returns the status."""
    command, _, rows, flags = JOBS[name]
    source = model.with_name("in.jsonl")
    source.write_text("".join(json.dumps(row) + "\n" for row in rows[:count]))
    flags = [*flags, "--max-tokens", 4] if command == "generate" else flags
    words = [command, model, "--input", source, "--output", output, *flags, *more_flags]
    return main(list(map(str, words)))


if __name__ == "__main__":
    for job, (_, make, _, _) in JOBS.items():
        with tempfile.TemporaryDirectory() as scratch:
            assert not run(job, make(Path(scratch)), STORED_ROWS, Path(sys.argv[1], f"{job}.jsonl"))
