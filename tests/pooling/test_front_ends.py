"""Embeddings and scores through the Python API, the server and the commands, with bad input."""

import json

import encoders
import numpy as np
import openai
import pytest
import tiny
from encoders import TEXTS, vectors
from loopback import serving

from forerun import LLM
from forerun.cli.main import main
from forerun.llm import engine_of
from forerun.server.pooling import EmbeddingRequest

LONG = "otter " * 400


def test_a_long_text_is_refused_by_its_index_unless_it_may_be_cut(bert):
    llm = LLM(bert)
    with pytest.raises(ValueError, match=r"text 2: it has .* 320 tokens.*truncate_prompt_tokens"):
        llm.embed(["a", "b", LONG * 10_000])
    assert len(llm.embed("a " * 318)[0].prompt_token_ids) == 320
    with pytest.raises(ValueError, match="text 0: it has 321 tokens"):
        llm.embed("a " * 319)
    (cut,) = llm.embed("a " * 5_000_000, truncate_prompt_tokens=5)
    assert cut.prompt_token_ids == llm.embed("a a a")[0].prompt_token_ids
    assert tiny.is_idle(llm)


@pytest.mark.parametrize(
    ("texts", "options", "cause"),
    [
        (["a", None], {}, "text 1: it must be a string"),
        (["\ud800"], {}, "text 0: .*not valid Unicode"),
        ([tiny.ids([])], {}, "text 0: it is empty"),
        ([tiny.ids([200])], {}, "from 0 to 199"),
        ("a", {"dimensions": 73}, "dimensions must be .* to 72"),
        ("a", {"truncate_prompt_tokens": 321}, "truncate_prompt_tokens must be .* to 320"),
        ("a", {"truncate_prompt_tokens": 2}, "no room for text"),
    ],
)
def test_bad_input_names_its_cause(bert, texts, options, cause):
    with pytest.raises(ValueError, match=cause):
        LLM(bert).embed(texts, **options)


def test_a_model_says_what_it_can_do(bert, reranker, llm):
    calls = {
        "generate text": [
            lambda model: model.generate("a"),
            lambda model: model.generate(tiny.ids([5])),
            lambda model: model.chat([{"role": "user", "content": "a"}]),
        ],
        "embed texts": [lambda model: model.embed("a")],
        "score documents": [lambda model: model.score("a", "b")],
    }
    for model, own in zip((llm, LLM(bert), LLM(reranker)), calls, strict=True):
        for task in calls.keys() - {own}:
            for call in calls[task]:
                with pytest.raises(ValueError, match=f"cannot {task}.* It can {own}"):
                    call(model)


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("modules.json", [], "must list a Transformer"),
        ("modules.json", [{"type": t, "path": ""} for t in ("A", "Pooling", "Dense")], "Dense"),
        ("1_Pooling/config.json", {"pooling_mode": ["cls", "max"]}, "pooling_mode"),
        ("sentence_bert_config.json", {"max_seq_length": "long"}, "max_seq_length"),
    ],
)
def test_pooling_that_would_differ_is_refused(bert, tmp_path, name, value, cause):
    folder = tiny.copy_checkpoint(bert, tmp_path / "model")
    (folder / name).write_text(json.dumps(value))
    with pytest.raises(ValueError, match=cause):
        LLM(folder)


def test_the_official_client_gets_the_same_bits(bert):
    llm = LLM(bert)
    wanted, ids = vectors(llm, TEXTS), [each.prompt_token_ids for each in llm.embed(TEXTS)]
    with serving(bert) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)

        def embedded(given, **options):
            answer = client.embeddings.create(model=str(bert), input=given, **options)
            assert [each.index for each in answer.data] == list(range(len(answer.data)))
            return np.array([each.embedding for each in answer.data], np.float32)

        assert tiny.same_bits(embedded(TEXTS), wanted)  # The client asks for base64.
        assert tiny.same_bits(embedded(ids, encoding_format="float"), wanted)
        assert tiny.same_bits(embedded(ids[0]), wanted[:1])
        assert len(embedded(["a"] * 2048)) == 2048
        short = wanted[:, :8] / np.linalg.norm(wanted[:, :8], axis=1, keepdims=True)
        assert np.allclose(embedded(TEXTS, dimensions=8), short, atol=1e-6)
        with pytest.raises(openai.BadRequestError, match="text 1: it has"):
            embedded(["a", LONG])
        with pytest.raises(openai.BadRequestError, match="--truncate-prompt-tokens"):
            embedded(LONG)
        for many in ["a"] * 2049, [ids[0]] * 2049:
            with pytest.raises(openai.BadRequestError, match="at most 2048"):
                embedded(many)
        for foreign in ids[0][1:], ids[0][:-1], [ids[0][0], 50_000, ids[0][-1]]:
            with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
                embedded([foreign])
        assert len(embedded(ids[0][1:], extra_body={"add_special_tokens": False})) == 1
        with pytest.raises(openai.BadRequestError, match="embed_dtype"):
            embedded("a", extra_body={"embed_dtype": "float16"})
        raw = embedded("a", extra_body={"use_activation": False})
        assert not np.isclose(np.linalg.norm(raw), 1)
        assert len(embedded(LONG, extra_body={"truncate_prompt_tokens": -1})) == 1
        with pytest.raises(openai.BadRequestError, match="It can embed texts"):
            client.chat.completions.create(model="", messages=[{"role": "user", "content": "a"}])
        assert "Traceback" not in server.log.read_text()


def test_reranking_gives_the_best_first(reranker):
    llm = LLM(reranker)
    wanted = [each.outputs.score for each in llm.score("otter", TEXTS)]
    best = sorted(range(len(TEXTS)), key=wanted.__getitem__, reverse=True)
    with serving(reranker, "--truncate-prompt-tokens", "-1") as server:
        client = openai.OpenAI(base_url=server.url, api_key="none", max_retries=0)
        body = {"query": "otter", "documents": [{"text": TEXTS[0]}, *TEXTS[1:]], "top_n": 3}
        for route in ("/v1/rerank", "/rerank", "/v2/rerank"):
            assert client.post(route, body=body, cast_to=object)["results"] == [
                {"index": i, "relevance_score": wanted[i], "document": {"text": TEXTS[i]}}
                for i in best[:3]
            ]

        def scores(**body):
            return [e["score"] for e in client.post("/v1/score", body=body, cast_to=object)["data"]]

        assert scores(text_1="otter", text_2=TEXTS) == wanted
        assert scores(queries=["otter"] * 2, documents=TEXTS[:2]) == wanted[:2]
        (cut,) = llm.score("otter", LONG, truncate_prompt_tokens=-1)
        assert scores(queries="otter", items=LONG) == [cut.outputs.score]
        limits = {"max_tokens_per_query": 1, "max_tokens_per_doc": 2}
        assert scores(queries="a a", items="a a a", **limits) == scores(queries="a", items="a a")
        with pytest.raises(openai.BadRequestError, match="one for each document"):
            scores(queries=["a", "b"], documents=["c"] * 3)


@pytest.mark.parametrize(
    ("command", "name", "text"),
    [
        ("embed", "in.txt", f"the otter\r\n{LONG}\r\na mill\r\n"),
        ("embed", "in.csv", f"\ufeffID;Text\n1;the otter\n2;{LONG}\n3;a mill\n"),
        (
            "generate",
            "in.jsonl",
            f'{{"url": "/v1/embeddings", "body": {{"input": ["the otter"]}}}}\n"{LONG}"\n'
            '{"prompt": "a mill"}',
        ),
    ],
    ids=["lines", "csv", "openai"],
)
def test_a_batch_job_embeds_each_row_and_resumes(bert, tmp_path, command, name, text):
    (tmp_path / name).write_text(text, newline="")
    output = tmp_path / "out.jsonl"
    words = [command, str(bert), "--input", str(tmp_path / name), "--output", str(output)]
    assert main(words) == 0
    whole = output.read_text()
    first, refused, last = map(json.loads, whole.splitlines())
    found = np.array([first["embedding"], last["embedding"]], np.float32)
    assert tiny.same_bits(found, vectors(LLM(bert), ["the otter", "a mill"]))
    assert "truncate_prompt_tokens" in refused["error"]
    output.write_text(whole[:-50])
    assert main(words) == 0
    assert output.read_text() == whole


def test_a_model_that_frames_no_text_refuses_ids_that_no_text_gives(llama, tmp_path):
    folder = tiny.copy_checkpoint(llama, tmp_path / "model")
    path = folder / "tokenizer.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"post_processor": None}))
    engine = engine_of(LLM(folder, runner="pooling"))
    own = engine.tokenizer.encode("the heron", False)
    spelt = engine.tokenizer.convert_tokens_to_ids(list("the"))
    assert EmbeddingRequest(input=own).requests(engine, None)[0].prompt.tokens == own
    with pytest.raises(ValueError, match="check_embedding_ctx_length"):
        EmbeddingRequest(input=spelt).requests(engine, None)


def test_a_job_does_not_resume_with_other_pooling(bert, tmp_path, capsys):
    folder = tiny.copy_checkpoint(bert, tmp_path / "model")
    (tmp_path / "in.txt").write_text("a\n")
    files = ["--input", str(tmp_path / "in.txt"), "--output", str(tmp_path / "out.jsonl")]
    assert main(["embed", str(folder), *files]) == 0
    encoders.with_modules(folder, "cls_token")
    assert main(["embed", str(folder), *files]) != 0
    assert "another row, model or flags" in capsys.readouterr().err


def test_the_command_prints_a_line_for_each_text(bert, tmp_path, capsys):
    assert (
        main(["embed", str(bert), "a", LONG, "--dimensions=4", "--truncate-prompt-tokens=-1"]) == 0
    )
    assert [len(json.loads(line)) for line in capsys.readouterr().out.splitlines()] == [4, 4]
    for words in (
        ["generate", "a"],
        ["bench"],
        ["quantize", "-q", "q8_0", "-o", str(tmp_path / "x.gguf")],
    ):
        assert main([words[0], str(bert), *words[1:]]) != 0
        assert "It can embed texts" in capsys.readouterr().err


def test_a_pair_that_is_cut_to_a_few_tokens_takes_no_more_than_its_length(reranker):
    llm, text = LLM(reranker), " " * 50_000 + "!" * 50_000
    results = llm.score(text, [text] * 500, truncate_prompt_tokens=5)
    assert results[-1].prompt_token_ids == llm.score("!", "!")[0].prompt_token_ids
