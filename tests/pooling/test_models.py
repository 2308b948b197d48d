"""Embeddings and scores, against sentence-transformers."""

import copy
import json
import random

import encoders
import gguf
import numpy as np
import pytest
import tiny
import torch
import transformers
from encoders import TEXTS, vectors
from sentence_transformers import CrossEncoder, SentenceTransformer

from forerun import LLM, native

PAIRS = [(tiny.CORPUS[0], text) for text in TEXTS] + [(TEXTS[-1] * 3, TEXTS[-1] * 2)]
FLAGS = ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens")


def expected(folder, texts=TEXTS):
    return SentenceTransformer(str(folder), device="cpu").encode(texts, batch_size=1)


def scores(llm):
    results = llm.score(*zip(*PAIRS, strict=True), truncate_prompt_tokens=-1)
    return np.array([each.outputs.score for each in results])


def make_decoder(folder, flag, **settings):
    tiny.make_checkpoint(folder, "qwen3", **settings)
    config = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"pad_token": "</s>"}))
    return encoders.with_modules(folder, flag) if flag else folder


@pytest.mark.parametrize("kind", ["bert", "xlm-roberta"])
def test_every_pooling_mode_matches(tmp_path, kind):
    encoders.make_encoder(tmp_path, kind)
    assert tiny.distance(vectors(LLM(tmp_path), TEXTS), expected(tmp_path)) < 2e-3
    for index, flag in enumerate(FLAGS):
        encoders.with_modules(tmp_path, flag, normalizes=index == 0)
        assert tiny.distance(vectors(LLM(tmp_path), TEXTS), expected(tmp_path)) < 2e-3, flag


def test_a_folder_that_todays_library_saves_keeps_its_prompt_and_its_length(bert, tmp_path):
    model = SentenceTransformer(str(bert), prompts={"q": "the mill: "}, default_prompt_name="q")
    model.max_seq_length = 20
    model.save(str(tmp_path))
    found = vectors(LLM(tmp_path), TEXTS, truncate_prompt_tokens=-1)
    assert tiny.distance(found, expected(tmp_path)) < 2e-3


def test_a_tokenizer_of_vocab_txt_alone_gives_the_same_bits(bert, tmp_path):
    folder = tiny.copy_checkpoint(bert, tmp_path / "old")
    (folder / "tokenizer.json").unlink()
    ids = encoders.word_pieces().get_vocab()
    (folder / "vocab.txt").write_bytes("\r\n".join(sorted(ids, key=ids.get)).encode("utf-8-sig"))
    assert tiny.same_bits(vectors(LLM(folder), TEXTS), vectors(LLM(bert), TEXTS))


@pytest.mark.parametrize("flag", ["lasttoken", "mean_tokens"])
def test_a_decoder_pools_to_the_same_bits_in_chunks_and_after_hits(tmp_path, flag):
    folder = make_decoder(tmp_path, flag)
    found = vectors(LLM(folder), TEXTS)
    assert tiny.distance(found, expected(folder)) < 2e-3
    cramped = LLM(folder, max_num_batched_tokens=7, num_gpu_blocks_override=16)
    assert tiny.same_bits(vectors(cramped, TEXTS * 2), np.concatenate([found, found]))
    assert bool(tiny.metrics_of(cramped)["prefix_cache_hits"]) == (flag == "lasttoken")
    assert tiny.distance(vectors(LLM(folder, backend="eager"), TEXTS), found) < 2e-3


def test_a_decoder_without_a_head_or_with_the_runner_set_gives_its_last_token(tmp_path):
    folder = make_decoder(tmp_path / "whole", None)
    found = vectors(LLM(folder, runner="pooling"), TEXTS)
    transformers.AutoModel.from_pretrained(folder).save_pretrained(folder)
    assert tiny.same_bits(vectors(LLM(folder), TEXTS), found)
    assert tiny.distance(found, expected(encoders.with_modules(folder, "lasttoken"))) < 2e-3


@pytest.mark.parametrize("quantization", [None, "q8_0"])
def test_a_text_has_the_same_bits_in_any_batch(bert, monkeypatch, quantization):
    rng = random.Random(0)
    texts = [" ".join(rng.choices(encoders.WORDS, k=rng.choice([0, 1, 9, 60]))) for _ in range(40)]
    llm = LLM(bert, quantization=quantization, num_threads=1)
    alone = np.concatenate([vectors(llm, text) for text in texts])
    for isa in native.core().supported_isas():
        monkeypatch.setenv("FORERUN_ISA", isa)
        order = rng.sample(range(len(texts)), len(texts))
        settings = {"max_num_seqs": rng.choice([3, 64]), "max_num_batched_tokens": 4096}
        llm = LLM(bert, quantization=quantization, num_threads=rng.choice([2, 5]), **settings)
        assert tiny.same_bits(vectors(llm, [texts[i] for i in order]), alone[order]), isa
        assert tiny.is_idle(llm)


def test_a_text_of_thousands_of_tokens_runs_whole(tmp_path):
    encoders.make_encoder(tmp_path, max_position_embeddings=2500, num_hidden_layers=1)
    texts = ["a mill " * 480]
    assert len(LLM(tmp_path).embed(texts)[0].prompt_token_ids) > 2048
    assert tiny.distance(vectors(LLM(tmp_path), texts), expected(tmp_path, texts)) < 2e-3


@pytest.mark.parametrize("options", [{"backend": "eager"}, {"enforce_eager": True}])
def test_an_encoder_runs_op_by_op(reranker, options):
    assert np.allclose(scores(LLM(reranker, **options)), scores(LLM(reranker)), atol=2e-3)


@pytest.mark.parametrize("kind", ["bert", "xlm-roberta"])
def test_scores_match(tmp_path, kind):
    encoders.make_encoder(tmp_path, kind, scores=True)
    wanted = CrossEncoder(str(tmp_path), max_length=318 + 2 * (kind == "bert")).predict(PAIRS)
    assert np.ptp(wanted) > 0.02
    assert np.allclose(scores(LLM(tmp_path)), wanted, atol=1e-3)


def test_a_decoder_scores_by_its_last_token(tmp_path):
    auto = transformers.AutoModelForSequenceClassification
    model = auto.from_pretrained(make_decoder(tmp_path, None), num_labels=1)
    model = copy.deepcopy(model)  # Its weights may be mapped from the file that is replaced here.
    tiny.randomize(model, 1).save_pretrained(tmp_path)
    (result,) = LLM(tmp_path).score("the otter", "went under")
    wanted = model(torch.tensor([result.prompt_token_ids])).logits.sigmoid().item()
    assert result.outputs.score == pytest.approx(wanted, abs=1e-3)


@pytest.mark.parametrize("kind", ["bert", "xlm-roberta"])
def test_a_gguf_file_gives_the_bits_of_its_folder(tmp_path, kind):
    folder = encoders.with_modules(encoders.make_encoder(tmp_path / "e", kind), "cls_token")
    file = encoders.to_gguf(folder, tmp_path / "e.gguf", gguf.PoolingType.CLS)
    assert tiny.same_bits(vectors(LLM(file), TEXTS), vectors(LLM(folder), TEXTS))
    folder = encoders.make_encoder(tmp_path / "r", kind, scores=True)
    file = encoders.to_gguf(folder, tmp_path / "r.gguf", None)
    if kind == "bert":
        with pytest.raises(ValueError, match="leaves out BERT's pooler"):
            LLM(file)
    else:
        assert tiny.same_bits(scores(LLM(file)), scores(LLM(folder)))


def loaded(name):
    try:
        return LLM(name)
    except ConnectionError as error:
        pytest.skip(str(error))


@pytest.mark.sweep("all-MiniLM")
@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        "intfloat/e5-small-v2",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    ],
)
def test_real_embeddings_match(name):
    texts = [*TEXTS, "", "Größe [SEP] 😀\n", TEXTS[-1] * 9]
    found = vectors(loaded(name), texts, truncate_prompt_tokens=-1)
    assert tiny.distance(found, expected(name, texts)) < 1e-3


def test_real_scores_match():
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    assert np.allclose(scores(loaded(name)), CrossEncoder(name).predict(PAIRS), atol=3e-3)
