import pytest
import safetensors.torch
import tiny
import torch
from tiny import distance, greedy, ids, logits_of

from forerun import LLM

TOKENS = tiny.random_tokens(70)


@pytest.fixture(scope="module")
def opt(tmp_path_factory):
    return tiny.make_checkpoint(tmp_path_factory.mktemp("opt"), "opt", ffn_dim=107)


@pytest.mark.parametrize("backend", ["cpu", "eager"])
def test_logits_match_transformers(opt, backend):
    found = logits_of(LLM(opt, backend=backend), TOKENS, chunk=17)
    assert max(map(distance, found, tiny.reference_logits(opt, TOKENS))) < 5e-3


def test_the_published_form_decodes_as_transformers_with_drafts_too(opt, tmp_path):
    """Most of the published ones are pickled, and lack the prefix `model.`."""
    folder = tiny.copy_checkpoint(opt, tmp_path / "m")
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    torch.save(
        {n.removeprefix("model."): t for n, t in tensors.items()}, folder / "pytorch_model.bin"
    )
    (folder / "model.safetensors").unlink()
    llm = LLM(folder, speculative_config={"model": opt, "adaptive": False})
    found = llm.generate(ids(TOKENS), greedy(20))[0].outputs[0].token_ids
    assert tiny.reference_logits(opt, TOKENS + found)[69:-1].argmax(1).tolist() == found


def test_the_one_with_late_norms_is_refused(opt, tmp_path):
    with pytest.raises(ValueError, match="do_layer_norm_before=False"):
        LLM(tiny.copy_checkpoint(opt, tmp_path / "m", do_layer_norm_before=False))
