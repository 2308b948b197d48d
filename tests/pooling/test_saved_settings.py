"""What sentence-transformers saves beside a model is applied or refused; and classifiers."""

import json

import encoders
import numpy as np
import openai
import pytest
import tiny
import torch
import transformers
from encoders import TEXTS, vectors
from loopback import serving
from sentence_transformers import CrossEncoder, SentenceTransformer

from forerun import LLM, PoolingParams

PAIRS = [(tiny.CORPUS[0], text) for text in TEXTS[:4]]
PAIR_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}so"


def decoder(folder, labels=0, template=tiny.TEMPLATE, **settings):
    pytest.importorskip("sentence_transformers", minversion="6.3")
    settings |= tiny.SIZES | {"pad_token_id": tiny.BOS, "num_labels": labels or 2}
    auto = transformers.AutoModelForSequenceClassification if labels else transformers.AutoModel
    model = auto.from_config(transformers.AutoConfig.for_model("qwen3", **settings))
    tiny.randomize(model, 0).save_pretrained(folder)
    tiny.save_tokenizer(folder)
    config = json.loads((folder / "tokenizer_config.json").read_text())
    config |= {"pad_token": "<s>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize(
    "options",
    [{}, {"prompts": {"q": "the mill"}, "default_prompt_name": "q"}, {"truncate_dim": 16}],
)
def test_an_embedder_that_is_built_on_a_chat_model(tmp_path, options):
    model = SentenceTransformer(str(decoder(tmp_path / "a")), device="cpu", **options)
    model.save(str(tmp_path / "b"))
    expected = model.encode(TEXTS, batch_size=1)
    assert tiny.distance(vectors(LLM(tmp_path / "b"), TEXTS), expected) < 2e-3


@pytest.mark.parametrize("template", [PAIR_TEMPLATE, None])
@pytest.mark.parametrize("options", [{}, {"prompts": {"q": "is it? "}, "default_prompt_name": "q"}])
def test_a_reranker_keeps_its_template_and_its_prompt(tmp_path, template, options):
    model = CrossEncoder(str(decoder(tmp_path / "a", 1, template)), device="cpu", **options)
    model.save(str(tmp_path / "b"))
    found = LLM(tmp_path / "b").score(*zip(*PAIRS, strict=True))
    expected = model.predict(PAIRS, batch_size=1)
    np.testing.assert_allclose([each.outputs.score for each in found], expected, atol=2e-3)


def test_an_unknown_setting_is_refused_by_name(tmp_path):
    folder = encoders.make_encoder(tmp_path)
    encoders.with_modules(folder, "cls_token", sentence_bert_config={"query_expansion": {"a": 1}})
    with pytest.raises(ValueError, match="query_expansion"):
        LLM(folder)


@pytest.mark.parametrize(
    ("problem", "activation"),
    [
        (None, lambda logits: logits.softmax(-1)),
        ("multi_label_classification", torch.sigmoid),
        ("regression", lambda logits: logits),
    ],
)
def test_a_classifier_matches_transformers(tmp_path, problem, activation):
    llm = LLM(decoder(tmp_path, 3, problem_type=problem))
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path).eval()
    raw = llm.classify(TEXTS, pooling_params=PoolingParams(use_activation=False))
    for result, plain in zip(llm.classify(TEXTS), raw, strict=True):
        with torch.inference_mode():
            logits = model(torch.tensor([result.prompt_token_ids])).logits[0]
        np.testing.assert_allclose(plain.outputs.probs, logits, atol=5e-3)
        np.testing.assert_allclose(result.outputs.probs, activation(logits), atol=5e-3)
    with pytest.raises(ValueError, match="It can classify texts"):
        llm.score("a", "b")


def test_pooling_params_of_an_embedding(bert):
    llm, params = LLM(bert), PoolingParams(dimensions=8, use_activation=False)
    (plain,), (usual,) = vectors(llm, "a", pooling_params=params), vectors(llm, "a", dimensions=8)
    assert abs(np.linalg.norm(plain) - 1) > 0.1
    np.testing.assert_allclose(plain / np.linalg.norm(plain), usual, atol=1e-6)


def test_the_servers_flag_truncates_on_each_route_that_scores(reranker):
    texts = ["a", "otter " * 400]
    expected = LLM(reranker).score("mill", texts, truncate_prompt_tokens=-1)
    expected = [each.outputs.score for each in expected]
    body = {"query": "mill", "documents": texts}
    with serving(reranker, "--truncate-prompt-tokens=-1") as server:
        client = openai.OpenAI(base_url=server.url, api_key="none")
        ranked = client.post("/v2/rerank", body=body, cast_to=object)["results"]
        pairs = {"text_1": "mill", "text_2": texts}
        scored = client.post("/v1/score", body=pairs, cast_to=object)["data"]
    assert [each["relevance_score"] for each in ranked] == sorted(expected, reverse=True)
    assert [each["score"] for each in scored] == expected
