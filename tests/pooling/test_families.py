"""Nomic, ModernBERT, EmbeddingGemma and Qwen3-Reranker, against their reference libraries."""

import json

import encoders
import gguf
import ggufs
import httpx
import numpy as np
import pytest
import safetensors.numpy
import stores
import tiny
import tokenizers
import torch
import transformers
from encoders import TEXTS, TOKENS, rows_of, vectors
from loopback import serving
from mock_hub import MockHub
from sentence_transformers import CrossEncoder, SentenceTransformer

from forerun import LLM, PoolingParams, native
from forerun.capabilities import Capability
from forerun.checkpoints.stores.outline import outline_of
from forerun.errors import ModelError
from forerun.text.loading import load_tokenizer

PAIRS = [(tiny.CORPUS[0], text) for text in TEXTS]
MARKS = {"pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 1}
SETTINGS = {
    "nomic_bert": {},
    "modernbert": MARKS
    | {"vocab_size": 333, "num_hidden_layers": 4, "local_attention": 10}
    | {"cls_token_id": 0, "sep_token_id": 1},
    "gemma3_text": tiny.SIZES
    | {"use_bidirectional_attention": True, "sliding_window": 10, "query_pre_attn_scalar": 20}
    | {"layer_types": ["sliding_attention", "full_attention"], "pad_token_id": 0},
}
BIASES = dict.fromkeys(["norm_bias", "attention_bias", "mlp_bias", "classifier_bias"], True)
QUESTION = '<s>Is it "so"?\nQuery: {query}\nDocument: {document}</s>\n\n'


def make(folder, kind, labels=0, **settings):
    tiny.needs_new_transformers()
    settings = encoders.SIZES | SETTINGS[kind] | settings | {"num_labels": labels or 2}
    auto = transformers.AutoModelForSequenceClassification if labels else transformers.AutoModel
    model = auto.from_config(transformers.AutoConfig.for_model(kind, **settings))
    with torch.no_grad():
        for name, parameter in tiny.randomize(model, 0).named_parameters():
            parameter += name.endswith("LayerNorm.weight")
    model.save_pretrained(folder)
    if kind == "nomic_bert":
        encoders.word_pieces().save_pretrained(folder)
        return folder
    backend = tiny.byte_tokenizer()
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A </s>", "<s> $A </s> $B </s>", [("<s>", 0), ("</s>", 1)]
    )
    roles = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<s>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **roles).save_pretrained(folder)
    return folder


def with_dense(folder, mode="mean", **options):
    """Saves a model as EmbeddingGemma is, with two matrices between Pooling and Normalize."""
    pytest.importorskip("sentence_transformers", minversion="6.3")
    from sentence_transformers.sentence_transformer import modules

    options = {"bias": False, "activation_function": None} | options
    dense = [tiny.randomize(modules.Dense(*sizes, **options), 1) for sizes in ((72, 99), (99, 40))]
    steps = [modules.Transformer(str(folder)), modules.Pooling(72, mode), *dense]
    model = SentenceTransformer(modules=[*steps, modules.Normalize()], device="cpu")
    model.save(str(folder / "saved"), create_model_card=False)
    return folder / "saved", model.encode(TEXTS, batch_size=1)


def reference_rows(folder):
    with torch.inference_mode():
        model = transformers.AutoModel.from_pretrained(folder)
        return model(torch.tensor([TOKENS])).last_hidden_state[0].numpy()


def scores(llm):
    return np.array([each.outputs.score for each in llm.score(*zip(*PAIRS, strict=True))])


def as_gguf(folder, architecture):
    """Returns the keys and tensors that llama.cpp's converter writes."""
    config, writer = json.loads((folder / "config.json").read_text()), gguf.GGUFWriter(None, "")
    if architecture == "nomic-bert":
        definition = json.loads((folder / "tokenizer.json").read_text())
        encoders.add_vocabulary(writer, definition, is_bert=True)
    else:
        ggufs.add_tokenizer(writer, folder)
        writer.add_add_eos_token(True)
    rope = config["rope_parameters"]
    own = {
        "block_count": config["num_hidden_layers"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config.get("num_key_value_heads"),
        "attention.key_length": config.get("head_dim"),
        "attention.layer_norm_epsilon": config.get("layer_norm_eps"),
        "attention.layer_norm_rms_epsilon": config.get("rms_norm_eps", config.get("norm_eps")),
        "attention.sliding_window": config.get("local_attention", config.get("sliding_window")),
        "rope.freq_base": rope.get("full_attention", rope)["rope_theta"],
        "rope.freq_base_swa": rope.get("sliding_attention", {}).get("rope_theta"),
    }
    keys = {key: each.value for key, each in writer.kv_data[0].items()}
    keys |= {f"{architecture}.{key}": value for key, value in own.items()}
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, tensors = gguf.get_tensor_name_map(kind, config["num_hidden_layers"]), {}
    for name, values in safetensors.numpy.load_file(folder / "model.safetensors").items():
        name = name.removeprefix("model.").replace("classifier.", "classifier.out_proj.")
        is_centered = architecture == "gemma-embedding" and name.endswith("norm.weight")
        usual = (names.get_name(each, (".weight", ".bias")) for each in (name, f"model.{name}"))
        tensors[next(filter(None, usual))] = values + 1 if is_centered else values
    return keys | {"general.architecture": architecture}, tensors


@pytest.fixture(scope="module", params=SETTINGS)
def embedder(request, tmp_path_factory):
    return make(tmp_path_factory.mktemp(request.param), request.param)


def test_every_row_matches(embedder):
    expected = reference_rows(embedder)
    for backend in ("cpu", "eager"):
        assert tiny.worst_row(rows_of(embedder, backend=backend), expected) < 5e-3, backend
    assert outline_of(embedder).capability is Capability.EMBED


@pytest.mark.sweep("modernbert")
def test_no_batch_or_thread_or_instruction_set_changes_a_bit(embedder, monkeypatch):
    texts, llm = [*TEXTS, tiny.ids(TOKENS)], LLM(embedder, num_threads=1)
    alone = np.concatenate([vectors(llm, [text]) for text in texts])
    for isa in native.core().supported_isas():
        monkeypatch.setenv("FORERUN_ISA", isa)
        assert tiny.same_bits(vectors(LLM(embedder, num_threads=5), texts[::-1]), alone[::-1]), isa


@pytest.mark.sweep("modernbert")
def test_the_gpu_has_the_same_bits(embedder):
    found, expected = LLM(embedder, **tiny.ON_GPU), LLM(embedder)
    for texts in [tiny.ids(TOKENS), "a"], [tiny.ids(TOKENS[:8])]:
        assert tiny.same_bits(vectors(found, texts), vectors(expected, texts))


@pytest.mark.sweep
def test_triton_says_that_it_lacks_the_window(tmp_path):
    pytest.importorskip("triton")
    from forerun.backends.triton.program import lacking

    graph = tiny.runner_of(LLM(make(tmp_path, "modernbert"))).model.graph
    assert lacking(graph) == "attention with a window on both sides"


@pytest.mark.sweep
def test_modernberts_first_configs_and_its_biases(tmp_path):
    older = {"global_attn_every_n_layers": 2, "global_rope_theta": 900.0, "local_rope_theta": 50.0}
    folder = make(tmp_path / "a", "modernbert", hidden_activation="silu", **BIASES)
    dropped = "layer_types", "rope_parameters"
    folder = tiny.copy_checkpoint(folder, tmp_path / "b", dropped, local_attention=7, **older)
    assert tiny.worst_row(rows_of(folder), reference_rows(folder)) < 5e-3


def test_nomics_own_config_and_its_gguf_file(tmp_path, monkeypatch):
    folder = make(tmp_path / "a", "nomic_bert", **tiny.rope("default"))
    expected = rows_of(folder)
    own = {"n_embd": 72, "n_inner": 107, "n_layer": 2, "n_head": 6, "rotary_emb_base": 500}
    own |= {"activation_function": "swiglu", "n_positions": 8192, "auto_map": {"AutoModel": "a.B"}}
    dropped = {*encoders.SIZES, "rope_parameters", "head_dim", "hidden_act"} - {"vocab_size"}
    assert tiny.same_bits(
        rows_of(tiny.copy_checkpoint(folder, tmp_path / "b", dropped, **own)), expected
    )
    file = ggufs.write(tmp_path / "m.gguf", *as_gguf(folder, "nomic-bert"))
    usual = LLM(encoders.with_modules(folder, "mean_tokens"))
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "store"))
    layers = {"template": "{{ .Prompt }}", "params": {"num_ctx": 8192}}
    stores.in_ollama(tmp_path / "store", "nomic-embed-text/latest", file, **layers)
    assert tiny.same_bits(vectors(LLM("nomic-embed-text"), TEXTS), vectors(usual, TEXTS))
    assert outline_of(file).capability is Capability.EMBED
    for key in "prenorm", "use_rms_norm", "activation_function":
        with pytest.raises(ModelError, match=f"{key}=2 is not supported"):
            LLM(folder, hf_overrides={key: 2})
    with pytest.raises(ModelError, match=r"no use for the tensor encoder\.layers\.1\."):
        LLM(folder, hf_overrides={"num_hidden_layers": 1})


@pytest.mark.sweep
def test_nomic_as_transformers_names_it_scores(tmp_path):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        make(tmp_path / "a", "nomic_bert", 1)
    )
    model.save_pretrained(tmp_path / "b", save_original_format=False)
    encoders.word_pieces().save_pretrained(tmp_path / "b")
    found = scores(LLM(tmp_path / "a"))
    np.testing.assert_allclose(found, CrossEncoder(str(tmp_path / "a")).predict(PAIRS), atol=2e-3)
    assert tiny.same_bits(scores(LLM(tmp_path / "b")), found)


@pytest.mark.sweep("mean")
@pytest.mark.parametrize("pooling", ["mean", "cls"])
def test_modernbert_scores(tmp_path, pooling):
    folder = make(tmp_path, "modernbert", 1, classifier_pooling=pooling)
    found, expected = scores(LLM(folder)), CrossEncoder(str(folder)).predict(PAIRS)
    assert np.ptp(expected) > 0.02
    np.testing.assert_allclose(found, expected, atol=2e-3)
    keys, tensors = as_gguf(folder, "modern-bert")
    own = {"output_labels": ["LABEL_0"], "pooling_type": 1 if pooling == "mean" else 2}
    keys = {f"modern-bert.classifier.{key}": value for key, value in own.items()} | keys
    file = ggufs.write(tmp_path / "m.gguf", keys, tensors)
    assert tiny.same_bits(scores(LLM(file)), found)
    assert outline_of(file).capability is outline_of(folder).capability is Capability.SCORE


@pytest.mark.sweep
@pytest.mark.parametrize("kind", SETTINGS)
def test_a_classifier_matches_on_each_backend_and_in_the_server(tmp_path, kind):
    own = BIASES | {"classifier_pooling": "mean"} if kind == "modernbert" else {}
    folder = make(tmp_path, kind, 3, **own)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    results = LLM(folder).classify(TEXTS)
    found = [each.outputs.probs for each in results]
    with torch.inference_mode():
        logits = torch.cat([model(torch.tensor([r.prompt_token_ids])).logits for r in results])
    np.testing.assert_allclose(found, logits.softmax(-1), atol=5e-3)
    eager, on_gpu = (LLM(folder, **o).classify(TEXTS) for o in ({"backend": "eager"}, tiny.ON_GPU))
    np.testing.assert_allclose([each.outputs.probs for each in eager], found, atol=5e-3)
    assert [each.outputs.probs for each in on_gpu] == found
    with serving(folder) as server:
        address = server.url.removesuffix("/v1") + "/classify"
        served = httpx.post(address, json={"input": TEXTS}, timeout=60).json()["data"]
    assert [each["probs"] for each in served] == found
    assert outline_of(folder).capability is Capability.CLASSIFY


@pytest.mark.sweep
def test_the_server_names_the_labels_of_a_folder_and_of_a_file(tmp_path):
    folder = make(tmp_path, "modernbert", 2)  # Its config has no names for two labels.
    keys, tensors = as_gguf(folder, "modern-bert")
    own = {"modern-bert.classifier.output_labels": ["ebb", "flood"]}
    file = ggufs.write(tmp_path / "m.gguf", own | keys, tensors)
    for model, names in (folder, ["LABEL_0", "LABEL_1"]), (file, ["ebb", "flood"]):
        with serving(model) as server:
            address = server.url.removesuffix("/v1") + "/classify"
            (served,) = httpx.post(address, json={"input": "a"}, timeout=60).json()["data"]
        assert served["label"] == names[np.argmax(served["probs"])]


def test_embeddinggemma_from_its_folder_and_from_both_kinds_of_gguf(tmp_path):
    folder, expected = with_dense(make(tmp_path, "gemma3_text", layer_types=None))
    found = vectors(LLM(folder), TEXTS)
    assert found.shape[1] == 40 and tiny.distance(found, expected) < 2e-3
    keys, tensors = as_gguf(folder, "gemma-embedding")
    keys["gemma-embedding.pooling_type"] = 1
    bare = ggufs.write(tmp_path / "a.gguf", keys, tensors)
    with pytest.raises(
        ModelError, match=r"lacks EmbeddingGemma's dense layers .* convert it again"
    ):
        LLM(bare)
    unprojected = vectors(LLM(bare, hf_overrides={"has_dense_layers": False}), TEXTS)
    files = (folder / f"{index}_Dense/model.safetensors" for index in (2, 3))
    first, second = (safetensors.numpy.load_file(file)["linear.weight"] for file in files)
    projected = unprojected @ first.T @ second.T
    assert tiny.distance(projected / np.linalg.norm(projected, axis=1)[:, None], expected) < 2e-3
    usual = tensors | {"dense_2.weight": first, "dense_3.weight": second}
    file = ggufs.write(tmp_path / "b.gguf", keys | {"gemma-embedding.dense_2_feat_in": 72}, usual)
    assert tiny.same_bits(vectors(LLM(file), TEXTS), found)
    keys = {key.replace("gemma-embedding", "gemma3"): value for key, value in keys.items()}
    keys |= {"general.architecture": "gemma3", "gemma3.rope.freq_base_swa": None}
    tensors["norm.weight"] = tensors.pop("output_norm.weight")
    tensors |= {"dense.0.weight": first, "dense.1.weight": second}
    ollamas = ggufs.write(tmp_path / "c.gguf", keys, tensors)
    assert tiny.same_bits(vectors(LLM(ollamas), TEXTS), found)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("mode", "activation"), [("cls", torch.nn.Tanh()), ("weightedmean", torch.nn.Identity())]
)
def test_dense_layers_with_a_bias(tmp_path, mode, activation):
    plain = encoders.make_encoder(tmp_path)
    folder, expected = with_dense(plain, mode, bias=True, activation_function=activation)
    assert tiny.distance(vectors(LLM(folder), TEXTS), expected) < 2e-3
    (folder / "1_Pooling/config.json").write_text('{"pooling_mode": "max"}')
    with pytest.raises(ModelError, match=r"Dense module .* after pooling by max"):
        LLM(folder)


@pytest.mark.sweep("True")
@pytest.mark.parametrize("is_tied", [True, False])
def test_qwen3_reranker(tmp_path, is_tied):
    pytest.importorskip("sentence_transformers", minversion="6.3")
    from sentence_transformers.cross_encoder.modules import LogitScore, Transformer

    plain = tiny.make_checkpoint(tmp_path / "a", "qwen3", tie_word_embeddings=is_tied)
    template = QUESTION.format(
        query="{{ messages[0].content }}", document="{{ messages[1].content }}"
    )
    settings = json.loads((plain / "tokenizer_config.json").read_text())
    settings |= {"pad_token": "</s>", "chat_template": template + "\n"}  # Jinja drops one.
    (plain / "tokenizer_config.json").write_text(json.dumps(settings))
    decoder = Transformer(str(plain), transformer_task="text-generation")
    model, folder = CrossEncoder(modules=[decoder, LogitScore(70, 9)], device="cpu"), tmp_path / "b"
    model.save(str(folder), create_model_card=False)
    found, expected = scores(LLM(folder)), model.predict(PAIRS, batch_size=1)
    assert np.ptp(expected) > 0.02
    np.testing.assert_allclose(found, expected, atol=2e-3)
    cramped = LLM(folder, max_num_batched_tokens=7, num_gpu_blocks_override=16)
    assert tiny.same_bits(scores(cramped), found) and tiny.metrics_of(cramped)["prefix_cache_hits"]
    (raw,) = cramped.score(*PAIRS[0], pooling_params=PoolingParams(use_activation=False))
    assert 1 / (1 + np.exp(-raw.outputs.score)) == pytest.approx(found[0], abs=1e-6)
    if not is_tied:
        assert tiny.same_bits(scores(LLM(folder, **tiny.ON_GPU)), found)
        np.testing.assert_allclose(scores(LLM(folder, backend="eager")), found, atol=2e-3)

    keys, tensors = ggufs.contents(ggufs.convert(plain, tmp_path / "plain.gguf"))
    head = tensors["token_embd.weight"] if is_tied else tensors["output.weight"]
    tensors = {name: each for name, each in tensors.items() if name != "output.weight"}
    keys = {"qwen3.pooling_type": 4, "qwen3.classifier.output_labels": ["yes", "no"]} | keys
    keys["tokenizer.chat_template.rerank"] = QUESTION
    file = ggufs.write(tmp_path / "m.gguf", keys, tensors | {"cls.output.weight": head[[70, 9]]})
    assert tiny.same_bits(scores(LLM(file)), found)
    assert outline_of(file).capability is outline_of(folder).capability is Capability.SCORE
    with pytest.raises(ValueError, match="judges only pairs"):
        cramped.classify("a")
    (folder / "1_LogitScore/config.json").write_text('{"true_token_id": 333}')
    with pytest.raises(ModelError, match="token 333 is outside the vocabulary"):
        LLM(folder)


@pytest.mark.sweep
def test_the_real_modernbert_matches_past_its_window():
    name, texts = "answerdotai/ModernBERT-base", [*TEXTS, "", "Größe  [MASK] 😀\n", TEXTS[-1] * 4]
    try:
        results = LLM(name).embed(texts)
    except ConnectionError as error:
        pytest.skip(str(error))
    assert len(results[-1].prompt_token_ids) > 256
    expected = SentenceTransformer(name, device="cpu").encode(texts, batch_size=1)
    assert tiny.worst_row(np.array([each.outputs.embedding for each in results]), expected) < 1e-3


@pytest.mark.sweep
def test_modernberts_tokenizer_from_gguf(tmp_path):
    try:
        real = transformers.AutoTokenizer.from_pretrained("answerdotai/ModernBERT-base")
    except OSError as error:
        pytest.skip(str(error))
    kinds = {token: 3 if each.special else 4 for token, each in real.added_tokens_decoder.items()}
    merges = json.loads(real.backend_tokenizer.to_str())["model"]["merges"]
    own = {"model": "gpt2", "pre": "modern-bert", "merges": [" ".join(pair) for pair in merges]}
    own["tokens"] = real.convert_ids_to_tokens(range(len(real)))
    own["token_type"] = [kinds.get(token, 1) for token in range(len(real))]
    own |= {"bos_token_id": real.cls_token_id, "eos_token_id": real.sep_token_id}
    own |= {"add_bos_token": True, "add_eos_token": True}
    keys = {f"tokenizer.ggml.{key}": value for key, value in own.items()}
    file = ggufs.write(tmp_path / "m.gguf", {"general.architecture": "modern-bert"} | keys, {})
    pair = "Größe  [MASK] 😀\n    x", "e\u0301 don't 12345"
    assert load_tokenizer(file).backend.encode(*pair).ids == real(*pair).input_ids


@pytest.mark.sweep
def test_dense_layers_are_downloaded(tmp_path):
    folder, expected = with_dense(make(tmp_path / "a", "gemma3_text"))
    (folder / "2_Dense/pytorch_model.bin").write_text("not needed")
    hub = MockHub(tmp_path, {"a/dense": folder})
    try:
        printed = hub.forerun("embed", "a/dense", TEXTS[0]).stdout
    finally:
        hub.stop()
    assert tiny.distance(np.array(json.loads(printed)), expected[0]) < 2e-3
    assert "2_Dense/pytorch_model.bin" not in hub.downloaded
