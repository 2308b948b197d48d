import itertools
import json
import re
import shutil
import signal
from functools import partial

import drafters
import numpy as np
import pytest
import tiny
import torch
from safetensors.torch import load_file

from forerun import LLM
from forerun.cli.main import main
from forerun.engine import Engine
from forerun.engine.completion import Completion
from forerun.speculation.drafters.speculator import SpeculatorModel, SpeculatorRunner
from forerun.speculation.picking import Picker
from forerun.training import fitting, trainer
from forerun.training.corpus import Corpus

WORDS = " ".join(tiny.CORPUS).split()


@pytest.fixture(scope="module")
def prompts(tmp_path_factory):
    path, rng = tmp_path_factory.mktemp("prompts") / "prompts.txt", np.random.default_rng(0)
    path.write_text("\n".join(" ".join(rng.choice(WORDS, 3)) for _ in range(200)))
    return path


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    """Its newest token counts for more than its context. The usual random model is chaotic."""
    settings = {"embedding_multiplier": 8.0, "attention_multiplier": 0.02, "logits_scaling": 0.3}
    return tiny.make_checkpoint(tmp_path_factory.mktemp("target"), "granite", **settings)


@pytest.fixture
def train(target, prompts):
    def run(output, *words):
        settings = ["--max-tokens", 24, "--samples", 2, "--epochs", 2, "--shortlist", 320, *words]
        return main(
            list(
                map(
                    str, ["train-speculator", target, "--prompts", prompts, "-o", output, *settings]
                )
            )
        )

    return run


def test_it_learns_and_the_engine_runs_the_same_function(
    train, target, tmp_path, capsys, monkeypatch
):
    made, fit = [], trainer.fit
    monkeypatch.setattr(
        trainer, "fit", lambda model, *rest: (made.append(model), fit(model, *rest))
    )
    assert train(tmp_path, "--epochs", 10, "--samples", 3, "--width", 100) == 0
    first, bigram = map(
        float, re.search(r"1 +(\S+)%.*table: (\S+)%", capsys.readouterr().out).groups()
    )
    assert first > 25 and first > bigram
    assert json.loads((tmp_path / "config.json").read_text())["base_model_archs"] == [
        "GraniteForCausalLM"
    ]

    llm = LLM(target)
    model = SpeculatorModel.load(str(tmp_path), None, tiny.runner_of(llm).model, "auto", None)
    runner, hidden = SpeculatorRunner(model, tiny.runner_of(llm).platform, 5, 2), torch.randn(5, 72)
    tokens, states = torch.randint(333, (3, 5)), runner.first_states(hidden.numpy())
    for step, expected in enumerate(made[0](hidden, list(tokens))):
        result = runner.run(step, tokens[step].tolist(), states)
        np.testing.assert_allclose(
            result.logits, expected.detach(), atol=0.03 * expected.std().item()
        )
        states = runner.next_states(result, np.arange(5))

    fast = LLM(target, speculative_config={"model": tmp_path, "adaptive": False})
    asked = [f"{word} weir" for word in WORDS[:20]], tiny.greedy(24)
    assert tiny.answers(fast.generate(*asked)) == tiny.answers(llm.generate(*asked))
    metrics = tiny.metrics_of(fast)
    assert metrics["spec_decode_num_accepted_tokens"] > 0.1 * metrics["spec_decode_num_drafts"]


def interrupt(monkeypatch, owner, name, after):
    original, calls = getattr(owner, name), []

    def counted(*arguments, **keywords):
        calls.append(None)
        if len(calls) == after:
            raise KeyboardInterrupt
        return original(*arguments, **keywords)

    monkeypatch.setattr(owner, name, counted)
    return calls


@pytest.mark.sweep
def test_interrupted_generation_loses_no_token(train, tmp_path, monkeypatch, request):
    made = interrupt(monkeypatch, Completion, "commit", after=None)
    assert train(tmp_path / "whole") == 0
    total, step, steps = len(made), Engine.step, itertools.count(1)

    def terminated_now_and_then(self):
        if next(steps) % 45 == 0:
            signal.raise_signal(signal.SIGTERM)
        return step(self)

    request.addfinalizer(partial(signal.signal, signal.SIGINT, signal.getsignal(signal.SIGINT)))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    monkeypatch.setattr(Engine, "step", terminated_now_and_then)
    statuses = [train(tmp_path / "cut") for _ in range(8)]
    assert statuses[:3] == [130] * 3 and statuses[-1] == 0 and len(made) == 2 * total
    cut, whole = (Corpus(tmp_path / name / "work", "training") for name in ("cut", "whole"))
    ours, theirs = (
        sorted(
            zip(
                *each.passages(each.files)[:2],
                map(bytes, each.passages(each.files).states),
                strict=True,
            )
        )
        for each in (cut, whole)
    )
    assert ours == theirs


@pytest.mark.sweep
def test_a_state_is_used_only_with_its_own_data(train, tmp_path, caplog):
    assert (train(tmp_path), train(tmp_path), caplog.text) == (0, 0, "")
    assert train(tmp_path, "--samples", 3) == 0 and "starts anew" in caplog.text
    corpus = Corpus(tmp_path / "work", "training")
    jobs = sorted(corpus.column("jobs"))
    corpus.files[0].write_text("damaged")
    assert train(tmp_path, "--samples", 3) == 1
    corpus.files[0].unlink()
    assert train(tmp_path, "--samples", 3) == 0 and sorted(corpus.column("jobs")) == jobs
    assert len(list(tmp_path.glob("work/state-*"))) == 1


def test_interrupted_training_ends_with_the_same_weights(train, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        interrupt(patch, fitting, "_loss", after=1)
        assert train(tmp_path / "whole") == 130
    shutil.copytree(tmp_path / "whole", tmp_path / "cut")
    with monkeypatch.context() as patch:
        total = interrupt(patch, fitting, "_loss", after=None)
        assert train(tmp_path / "whole") == 0
    calls = interrupt(monkeypatch, fitting, "_loss", after=20)
    assert (train(tmp_path / "cut"), train(tmp_path / "cut")) == (130, 0)
    assert len(calls) == len(total) + 1
    ours, theirs = (load_file(tmp_path / name / "model.safetensors") for name in ("cut", "whole"))
    assert all(torch.equal(ours[name], theirs[name]) for name in theirs)


def test_the_corpus_is_read_a_part_at_a_time(train, tmp_path, monkeypatch):
    monkeypatch.setattr("forerun.training.workspace.SAVE_SECONDS", 0)
    monkeypatch.setattr(fitting, "MEMORY_BYTES", 300_000)
    sizes, read = [], Corpus.passages
    monkeypatch.setattr(
        Corpus, "passages", lambda self, files: (sizes.append(len(files)), read(self, files))[1]
    )
    assert train(tmp_path, "--epochs", 1) == 0
    assert max(sizes) < len(Corpus(tmp_path / "work", "training").files) / 2


def test_the_time_budget_ends_it(train, tmp_path):
    assert train(tmp_path, "--minutes", 0.02, "--samples", 200, "--epochs", 10**6) == 0
    assert len(Corpus(tmp_path / "work", "training").column("jobs")) < 100 * 190


def test_folders_that_are_refused(train, target, tmp_path, capsys):
    assert train(target) == 1 and "not an empty folder" in capsys.readouterr().err
    (tmp_path / "work").mkdir()
    (tmp_path / "config.json").write_text("mine")
    assert train(tmp_path) == 1 and "not an empty folder" in capsys.readouterr().err
    (tmp_path / "config.json").unlink()
    assert train(tmp_path, "--width", 10**7) == 1 and "Lower --width" in capsys.readouterr().err
    assert train(tmp_path, "--device", "abacus") == 1 and "'abacus'" in capsys.readouterr().err
    assert train(tmp_path) == 0
    assert (
        train(tmp_path, "--max-tokens", 9) == 1 and "another max tokens" in capsys.readouterr().err
    )
    assert train(tmp_path, "-q", "q8_0") == 1 and "another model" in capsys.readouterr().err


def test_an_eagle3_drafter_learns_and_the_engine_runs_the_same_function(
    train, target, tmp_path, capsys, monkeypatch
):
    made, fit = [], trainer.fit
    monkeypatch.setattr(
        trainer, "fit", lambda model, *rest: (made.append(model), fit(model, *rest))
    )
    assert train(tmp_path, "--kind", "eagle3", "--shortlist", 200) == 0
    report = re.search(r"1 +(\S+)%.*table: (\S+)%", capsys.readouterr().out)
    assert float(report[1]) > max(25, float(report[2]))
    assert train(tmp_path) == 1 and "another kind" in capsys.readouterr().err

    found, extend = [], Picker.extend
    monkeypatch.setattr(Picker, "extend", lambda *call: (found.append(call[1:3]), extend(*call))[1])
    config = {"model": tmp_path, "adaptive": False, "quantization": "none"}
    prompt = tiny.random_tokens(40, vocabulary=20)
    (result,) = LLM(target, speculative_config=config).generate(tiny.ids(prompt), tiny.greedy(5))
    tokens = [*prompt, result.outputs[0].token_ids[0], *found[0][0].tokens[:2]]
    with torch.no_grad():
        states = drafters.states_of(tiny.reference_model(target), tokens[:-1])
        states = torch.stack([states[layer] for layer in made[0].layers], 1)
        head = made[0].tensors(1 / 0.3)["lm_head.weight"].float()
        unrolled = made[0](torch.tensor(tokens[1:]), states, 3, 3)
        for out, (_, logits) in zip(unrolled, found[:3], strict=True):
            assert tiny.distance(logits, (head @ out[0]).numpy()) < 0.03


def test_an_eagle3_corpus_has_the_models_states_even_if_interrupted(
    train, target, tmp_path, monkeypatch
):
    interrupt(monkeypatch, Engine, "step", after=40)
    words = "--kind", "eagle3", "--samples", 1, "--epochs", 1, "--num-gpu-blocks-override", 40
    assert (train(tmp_path, *words), train(tmp_path, *words)) == (130, 0)
    corpus, model = Corpus(tmp_path / "work", "training"), tiny.reference_model(target)
    passages = corpus.passages(corpus.files)
    for start in passages.starts()[::7]:
        text = slice(start, start + passages.remaining[start] + 1)
        with torch.no_grad():
            states = drafters.states_of(model, passages.tokens[text][:-1].tolist())
        found = passages.states[text][1:].astype(np.float32)
        is_answer = found[:, -72:].any(1, keepdims=True)
        expected = np.hstack([states[0], states[1], states[1], states[2].numpy() * is_answer])
        assert tiny.distance(found, expected) < 0.01 and 0 < is_answer.sum() <= 24


@pytest.mark.parametrize(("family", "scale"), [("gemma4 small", 1), ("granite", None)])
def test_a_soft_cap_is_not_taken_for_the_logit_scale(family, scale, tmp_path):
    folder = tiny.make_checkpoint(tmp_path, **tiny.ALL_FAMILIES[family])
    config = json.loads((folder / "config.json").read_text())
    assert config.get("final_logit_softcapping") or config["logits_scaling"] != 1
    graph = tiny.runner_of(LLM(folder)).model.graph
    assert graph.logit_scale == pytest.approx(scale or 1 / config["logits_scaling"])
