"""Nomic v2, which transformers lacks: against its maths in PyTorch, and against llama.cpp."""

import json

import encoders
import gguf
import numpy as np
import pytest
import safetensors.torch
import tiny
import torch
from encoders import TEXTS, TOKENS, rows_of, vectors
from families import edited
from torch.nn import functional

from forerun import LLM, native
from forerun.errors import ModelError

WIDTH, INNER, HEADS, LAYERS, EXPERTS = 72, 107, 6, 4, 5
CONFIG = {"architectures": ["NomicBertModel"], "auto_map": {"AutoModel": "a.B"}, "vocab_size": 200}
CONFIG |= {"n_embd": WIDTH, "n_inner": INNER, "n_head": HEADS, "n_layer": LAYERS}
CONFIG |= {"activation_function": "gelu", "layer_norm_epsilon": 1e-5, "rotary_emb_base": 500}
CONFIG |= {"num_experts": EXPERTS, "moe_top_k": 2, "moe_every_n_layers": 2, "type_vocab_size": 1}
CONFIG |= {"qkv_proj_bias": True, "mlp_fc1_bias": True, "mlp_fc2_bias": True, "ffn_div": 1}
CONFIG |= {"moe_normalize_expert_weights": False, "router_aux_loss_coef": 0.1}


def random_tensors():
    """Returns the tensors under the names of the published checkpoint."""
    shapes = {"embeddings.word_embeddings.weight": (200, WIDTH)}
    shapes["embeddings.token_type_embeddings.weight"] = 1, WIDTH
    biased = {"emb_ln": (WIDTH,)}
    for layer in range(LAYERS):
        name = f"encoder.layers.{layer}"
        biased |= {f"{name}.norm1": (WIDTH,), f"{name}.attn.Wqkv": (3 * WIDTH, WIDTH)}
        biased |= {f"{name}.norm2": (WIDTH,), f"{name}.attn.out_proj": (WIDTH, WIDTH)}
        if layer % 2:
            shapes |= {f"{name}.mlp.experts.mlp.w{n}": (EXPERTS * INNER, WIDTH) for n in (1, 2)}
            shapes[f"{name}.mlp.router.layer.weight"] = EXPERTS, WIDTH
            shapes[f"{name}.mlp.experts.bias"] = (WIDTH,)
        else:
            biased |= {f"{name}.mlp.fc1": (INNER, WIDTH), f"{name}.mlp.fc2": (WIDTH, INNER)}
    for name, shape in biased.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    generator = torch.Generator().manual_seed(0)
    return {
        name: torch.randn(shape, generator=generator) * 0.17
        + (len(shape) == 1 and name.endswith("weight"))
        for name, shape in shapes.items()
    }


def reference_rows(tensors):
    def pair(name):
        return tensors[f"{name}.weight"], tensors[f"{name}.bias"]

    def norm(x, name):
        return functional.layer_norm(x, [WIDTH], *pair(name), 1e-5)

    def turned(x):
        pairs = x.shape[-1] // 2
        angles = torch.arange(len(TOKENS))[:, None] * 500 ** -(torch.arange(pairs) / pairs)
        x = torch.complex(*x.chunk(2, -1)) * torch.exp(1j * angles)
        return torch.cat([x.real, x.imag], -1)

    def attention(x, name):
        parts = functional.linear(x, *pair(f"{name}.Wqkv")).view(len(x), 3, HEADS, -1)
        queries, keys, values = parts.permute(1, 2, 0, 3)
        mixed = functional.scaled_dot_product_attention(turned(queries), turned(keys), values)
        return functional.linear(mixed.transpose(0, 1).flatten(1), *pair(f"{name}.out_proj"))

    def mlp(x, name):
        inner = functional.gelu(functional.linear(x, *pair(f"{name}.fc1")))
        return functional.linear(inner, *pair(f"{name}.fc2"))

    def experts(x, name):
        shares = (x @ tensors[f"{name}.router.layer.weight"].T).softmax(1)
        shares = shares * (shares >= shares.topk(2).values[:, 1:])
        inner = functional.gelu(x @ tensors[f"{name}.experts.mlp.w1"].T)
        mixed = inner * shares.repeat_interleave(INNER, 1) @ tensors[f"{name}.experts.mlp.w2"]
        return mixed + tensors.get(f"{name}.experts.bias", 0)

    x = tensors["embeddings.word_embeddings.weight"][TOKENS]
    x = norm(x + tensors["embeddings.token_type_embeddings.weight"], "emb_ln")
    for layer in range(LAYERS):
        name = f"encoder.layers.{layer}"
        with tiny.HalfCache():
            x = norm(x + attention(x, f"{name}.attn"), f"{name}.norm1")
        x = norm(x + (experts if layer % 2 else mlp)(x, f"{name}.mlp"), f"{name}.norm2")
    return x.numpy()


@pytest.fixture(scope="module")
def tensors():
    return random_tensors()


@pytest.fixture(scope="module")
def folder(tensors, tmp_path_factory):
    folder = tmp_path_factory.mktemp("nomic")
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG))
    encoders.unigram().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def file(tensors, folder):
    """Has what llama.cpp's converter writes, which is all but the experts' bias."""
    writer = gguf.GGUFWriter(folder / "m.gguf", "nomic-bert-moe")
    sizes = {"block_count": LAYERS, "embedding_length": WIDTH, "feed_forward_length": INNER}
    sizes |= {"attention.head_count": HEADS, "context_length": 512, "pooling_type": 1}
    sizes |= {"expert_count": EXPERTS, "expert_used_count": 2, "moe_every_n_layers": 2}
    for key, size in sizes.items():
        writer.add_uint32(f"{writer.arch}.{key}", size)
    writer.add_layer_norm_eps(1e-5)
    writer.add_rope_freq_base(500)
    writer.add_causal_attention(False)
    writer.add_token_type_count(1)
    definition = json.loads((folder / "tokenizer.json").read_text())
    pieces = definition["model"]["vocab"]
    pieces += [[f"[PAD{token}]", -1e4] for token in range(len(pieces), 200)]
    encoders.add_vocabulary(writer, definition, is_bert=False)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.NOMIC_BERT_MOE, LAYERS)
    for name, values in tensors.items():
        if ".experts.mlp." in name:
            values = values.view(EXPERTS, INNER, WIDTH)
            name, values = f"{name}.weight", values.mT if name.endswith("w2") else values
        if not name.endswith("experts.bias"):
            usual = names.get_name(name, (".weight", ".bias"))
            writer.add_tensor(usual, values.squeeze().contiguous().numpy())
    encoders.finish(writer)
    return folder / "m.gguf"


def test_every_row_matches(tensors, folder, file):
    expected = reference_rows(tensors)
    for backend in ("cpu", "eager"):
        assert tiny.worst_row(rows_of(folder, backend=backend), expected) < 5e-3, backend
    unbiased = reference_rows({k: each for k, each in tensors.items() if "experts.bias" not in k})
    assert tiny.worst_row(rows_of(file), unbiased) < 5e-3 < tiny.distance(unbiased, expected)


@pytest.mark.sweep
def test_no_batch_or_hardware_changes_a_bit(folder, monkeypatch):
    texts, llm = [*TEXTS, tiny.ids(TOKENS)], LLM(folder, num_threads=1)
    alone = np.concatenate([vectors(llm, [text]) for text in texts])
    on_gpu = LLM(folder, **tiny.ON_GPU)
    assert tiny.same_bits(vectors(on_gpu, texts[2:4]), alone[2:4])
    assert tiny.same_bits(vectors(on_gpu, [texts[4]]), alone[4:5])
    for isa in native.core().supported_isas():
        monkeypatch.setenv("FORERUN_ISA", isa)
        assert tiny.same_bits(vectors(LLM(folder, num_threads=5), texts[::-1]), alone[::-1]), isa


@pytest.mark.sweep
def test_llama_cpp_gives_the_same_rows(file):
    llama_cpp = pytest.importorskip("llama_cpp")
    peer = llama_cpp.Llama(str(file), embedding=True, pooling_type=0, n_threads=1, verbose=False)
    peer.tokenize = lambda *_, **__: TOKENS
    # Its GELU is the form with tanh, so a near-tie may send a row to another expert.
    assert np.median(list(map(tiny.distance, rows_of(file), np.array(peer.embed("a"))))) < 5e-3


def test_what_is_not_read_is_refused(folder, file):
    others = {"num_shared_experts": 1, "moe_normalize_expert_weights": True, "ffn_div": 2}
    for key, value in (others | {"activation_function": "swiglu"}).items():
        with pytest.raises(ModelError, match=f"{key}={value!r} is not supported"):
            LLM(folder, hf_overrides={key: value})
    with pytest.raises(ModelError, match=r"expert_weights_scale=2\.5"):
        LLM(edited(file, {"expert_weights_scale": 2.5}))
    with pytest.raises(ModelError, match="are those of Nomic v1"):
        LLM(edited(file, {"rope.freq_base": 1000.0, "attention.layer_norm_epsilon": 1e-12}))
