import os
import pickle
import zipfile

import numpy as np
import pytest
import tiny
import torch
from safetensors.numpy import load_file, save_file
from scripted import Oracle
from tiny import answers, greedy, ids

from forerun import LLM
from forerun.backends.choice import chosen_platform
from forerun.config.arguments import EngineArgs
from forerun.errors import ModelError
from forerun.llm import engine_of
from forerun.runner.model import Model
from forerun.speculation.drafters.speculator import SpeculatorModel, SpeculatorRunner
from forerun.speculation.speculator import SpeculatorProposer

REFERENCES = ["mlp-tied", "mlp-untied", "sum-rnn", "sum-rnn-deep", "sum-lstm"]


@pytest.fixture(scope="module")
def their_target(tmp_path_factory):
    sizes = {"vocab_size": 97, "hidden_size": 64, "num_attention_heads": 4}
    folder = tiny.make_checkpoint(tmp_path_factory.mktemp("target"), **sizes)
    return Model.to_generate(folder)


@pytest.mark.parametrize(
    ("backend", "quantization"), [("eager", None), ("cpu", None), ("cpu", "q8_0")]
)
@pytest.mark.parametrize("name", REFERENCES)
def test_the_reference_checkpoints(their_target, name, backend, quantization):
    folder = tiny.public_data(f"speculators/{name}")
    expected = np.load(folder / "expected.npz")
    model = SpeculatorModel.load(str(folder), None, their_target, "auto", quantization)
    runner = SpeculatorRunner(model, chosen_platform(EngineArgs("m", backend=backend)), 6, 2)
    tokens, states = expected["token"], runner.first_states(expected["hidden"])
    for step in range(3):
        result = runner.run(step, tokens.tolist(), states)
        wanted, tokens = expected["logits"][:, step], expected["draft"][:, step]
        np.testing.assert_allclose(
            result.logits, wanted, atol=0.15 * wanted.std() if quantization else 2e-5
        )
        assert quantization or result.argmax_ids == tokens.tolist()
        states = runner.next_states(result, np.arange(len(tokens)))


@pytest.fixture
def speculator(tmp_path):
    return tiny.make_speculator(tmp_path / "speculator")


def pinned(model, speculator, **options):
    return LLM(model, speculative_config={"model": speculator, "adaptive": False}, **options)


def test_each_draft_starts_from_the_row_that_gave_the_newest_token(llama, speculator, monkeypatch):
    """With drafts of which none, some or all are accepted, through cache hits and preemption."""
    prompts = [ids(tiny.random_tokens(17 + seed, seed % 3)) for seed in range(5)]
    plain = LLM(llama).generate(prompts, greedy(40))
    oracle, seen = Oracle(plain, lambda position: position % 11 not in (2, 3, 6)), []

    def propose(self, contexts, limits):
        seen.extend((list(each.tokens), each._hidden_state) for each in contexts)
        return oracle.propose(contexts, limits)

    monkeypatch.setattr(SpeculatorProposer, "propose", propose)
    llm = pinned(llama, speculator, num_gpu_blocks_override=9, max_model_len=100)
    for _ in range(2):
        assert answers(llm.generate(prompts, greedy(40))) == answers(plain)
    metrics = tiny.metrics_of(llm)
    assert metrics["num_preemptions"] and metrics["prefix_cache_hits"]
    assert 0 < metrics["spec_decode_num_accepted_tokens"] < metrics["spec_decode_num_draft_tokens"]
    reference = tiny.reference_model(llama).model
    for tokens, state in seen:
        expected = reference(torch.tensor([tokens[:-1]])).last_hidden_state[0, -1].detach()
        np.testing.assert_allclose(state, expected, atol=0.02)


def test_a_batch_drafts_as_its_sequences_do_alone(llama, speculator, monkeypatch):
    propose, sizes = SpeculatorProposer.propose, set()

    def both_ways(self, contexts, limits):
        limits = [min(limit, 1 + index % 3) for index, limit in enumerate(limits)]
        drafts = propose(self, contexts, limits)
        assert drafts == [propose(self, [c], [n])[0] for c, n in zip(contexts, limits, strict=True)]
        sizes.update(len(draft.tokens) for draft in drafts)
        return drafts

    monkeypatch.setattr(SpeculatorProposer, "propose", both_ways)
    llm = pinned(llama, speculator)
    params = [greedy(9), tiny.SamplingParams(seed=1, ignore_eos=True)] * 3
    llm.generate([ids(tiny.random_tokens(5, seed)) for seed in range(6)], params)
    assert sizes == {1, 2, 3} and not engine_of(llm)._speculation.coordinator.sources[0].has_failed


def test_it_takes_the_targets_format_and_only_its_shortlist(llama, speculator):
    for options, expected in (({}, "float32"), ({"quantization": "q4_0"}, "q4_0")):
        engine = engine_of(pinned(llama, speculator, **options))
        proposer = engine._speculation.coordinator.sources[0].proposer
        formats = proposer.runner.model.layout.formats
        assert {format.name for format in formats.values()} == {expected}
        assert {w.shape[0] for w in formats if w.name.startswith("head")} == {111}


def test_suffix_decoding_joins_in(llama, speculator):
    config = {
        "method": "Arctic",
        "model": speculator,
        "enable_suffix_decoding": True,
        "adaptive": False,
    }
    llm = LLM(llama, speculative_config=config)
    first, again = (llm.generate("otter", greedy(60))[0].outputs[0] for _ in range(2))
    assert first.token_ids == again.token_ids
    assert again.spec_decode_metrics.num_accepted_tokens > 45


@pytest.mark.parametrize(
    ("settings", "keys", "message"),
    [
        ({"input_hidden_dim": 96}, {}, "hidden size of 96, but .* has 72"),
        ({"vocab_size": 400}, {}, "vocabulary of 400, but .* has 333"),
        ({"base_model_archs": ["Qwen2ForCausalLM"]}, {}, "for Qwen2ForCausalLM, but .* LlamaFor"),
        ({"architectures": ["EagleSpeculator"]}, {}, "EagleSpeculator is no speculator"),
        ({"method": "sum_gru"}, {}, "method='sum_gru' is not supported"),
        ({"inner_dim": "40.x"}, {}, "inner_dim must be an integer"),
        ({"proj_dim": 41}, {}, "do not fit"),
        ({"tie_lstm_embs": False}, {}, "_emb.0.weight is missing"),
        ({}, {"num_speculative_tokens": 4}, "is 4, but .* predicts 3 tokens"),
    ],
)
def test_refusals(llama, speculator, tmp_path, settings, keys, message):
    changed = tiny.copy_checkpoint(speculator, tmp_path / "changed", **settings)
    with pytest.raises(ValueError, match=message):
        LLM(llama, speculative_config={"model": changed, **keys})
    if "base_model_archs" in settings:
        LLM(llama, speculative_config={"model": changed, "skip_model_check": True})


@pytest.mark.parametrize(
    ("architectures", "skips", "notices"),
    [(None, False, 1), ([], False, 1), (None, True, 0), (["LlamaForCausalLM"], False, 0)],
)
def test_an_unchecked_fit_gets_a_notice(
    llama, speculator, tmp_path, caplog, architectures, skips, notices
):
    changed = tiny.copy_checkpoint(speculator, tmp_path / "changed", base_model_archs=architectures)
    LLM(llama, speculative_config={"model": changed, "skip_model_check": skips})
    assert caplog.text.count("has no base_model_archs") == notices


def test_a_model_is_no_speculator(llama):
    with pytest.raises(ValueError, match="LlamaForCausalLM is no speculator"):
        LLM(llama, speculative_config={"method": "mlp_speculator", "model": llama})


def test_a_shortlist_outside_the_vocabulary(llama, speculator):
    tensors = load_file(speculator / "model.safetensors")
    save_file(tensors | {"shortlist": np.array([1, 333])}, speculator / "model.safetensors")
    with pytest.raises(ValueError, match="ids below 333"):
        pinned(llama, speculator)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_pickled_checkpoint_reads_as_in_torch(llama, tmp_path, dtype):
    """With views, a prefix and parameters, and for a whole model as for a speculator."""
    folder = tiny.make_checkpoint(tmp_path, dtype=dtype)
    expected = tiny.logits_of(LLM(folder), [5, 6, 7])
    state = tiny.reference_model(folder).to(dtype).state_dict()
    head = state.pop("lm_head.weight")
    state["speculator.lm_head.weight"] = torch.nn.Parameter(
        torch.cat([head, head]).T.contiguous().T[333:]
    )
    torch.save(state, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    assert tiny.same_bits(tiny.logits_of(LLM(folder), [5, 6, 7]), expected)


def test_a_pickle_runs_no_code(llama, speculator, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (speculator / "model.safetensors").unlink()
    torch.save({"head.0.weight": MakesAFolder()}, speculator / "pytorch_model.bin")
    with pytest.raises(ModelError, match="mkdir, and only plain tensors are read"):
        pinned(llama, speculator)
    (speculator / "pytorch_model.bin").write_bytes(pickle.dumps(MakesAFolder()))
    with pytest.raises(ModelError, match="not a state dict"):
        pinned(llama, speculator)
    assert not (tmp_path / "ran").exists()


def test_a_view_past_its_storage(llama, speculator, tmp_path):
    (speculator / "model.safetensors").unlink()
    torch.save({"head.0.weight": torch.zeros(50)[30:]}, tmp_path / "whole")
    with (
        zipfile.ZipFile(tmp_path / "whole") as whole,
        zipfile.ZipFile(speculator / "pytorch_model.bin", "w") as cut,
    ):
        for name in whole.namelist():
            cut.writestr(name, whole.read(name)[: 160 if "/data/" in name else None])
    with pytest.raises(ModelError, match="is damaged"):
        pinned(llama, speculator)
