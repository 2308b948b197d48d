"""Gemma 2 against transformers' eager attention, with caps that its scores and logits reach."""

import ggufs
import pytest
import tiny
from families import (
    TOKENS,
    assert_matches,
    check_everywhere,
    check_folder,
    check_ranks,
    edited,
    exported,
    reference,
)

from forerun import LLM
from forerun.runner.model import Model

SETTINGS = {"num_hidden_layers": 3, "sliding_window": 19, "query_pre_attn_scalar": 20}
SETTINGS |= {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}


def made(folder, **settings):
    return tiny.make_checkpoint(folder, "gemma2", **SETTINGS | settings)


def converted(folder):
    def caps(writer):
        writer.add_attn_logit_softcapping(2.0)
        writer.add_final_logit_softcapping(3.0)

    path = ggufs.convert(folder, folder / "theirs.gguf", edit=caps)
    return edited(path, {"rope.freq_base": None, "rope.dimension_count": None})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return made(tmp_path_factory.mktemp("gemma2"))


def test_from_each_kind_of_file(folder):
    check_folder(folder)
    expected = reference(folder)
    assert_matches(converted(folder), expected)
    assert_matches(exported(folder), expected, tokenizer=folder)
    uncapped = LLM(folder, hf_overrides={"attn_logit_softcapping": None})
    assert tiny.distance(tiny.logits_of(uncapped, TOKENS), expected) > 0.1


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("settings", "lost"),
    [
        ({"query_pre_attn_scalar": 7, "attention_bias": True}, "scale"),
        ({"attn_logit_softcapping": None, "final_logit_softcapping": None}, "cap"),
    ],
)
def test_settings_that_gguf_cannot_hold(tmp_path, settings, lost):
    assert_matches(made(tmp_path, **settings), reference(tmp_path))
    with pytest.raises(ValueError, match=f"cannot hold this model's Attention {lost}"):
        exported(tmp_path)


@pytest.mark.sweep
def test_a_file_of_the_largest_ones_depth_has_its_scale(tmp_path):
    folder = made(tmp_path, num_hidden_layers=46, query_pre_attn_scalar=72 // 6)
    assert_matches(converted(folder), reference(folder)[:40])


@pytest.mark.sweep
def test_the_defaults_are_transformers(folder, tmp_path):
    dropped = [*list(SETTINGS)[1:], "layer_types", "rope_parameters", "hidden_activation"]
    bare = tiny.copy_checkpoint(folder, tmp_path / "bare", dropped, hidden_act="gelu")
    assert_matches(bare, reference(bare))


@pytest.mark.sweep
def test_scores_far_past_the_cap_stay_finite(tmp_path):
    assert_matches(made(tmp_path, query_pre_attn_scalar=1), reference(tmp_path))


@pytest.mark.sweep
@pytest.mark.parametrize("check", [check_everywhere, check_ranks])
def test_on_other_hardware(folder, check):
    check(folder)


@pytest.mark.sweep
def test_triton_says_what_it_lacks(folder):
    program = pytest.importorskip("forerun.backends.triton.program")
    assert "cap on attention" in program.lacking(Model.to_generate(folder).graph)


def test_what_is_not_read_is_refused(folder):
    with pytest.raises(ValueError, match="use_bidirectional_attention=True"):
        LLM(folder, hf_overrides={"use_bidirectional_attention": True})
    with pytest.raises(ValueError, match=r"rope\.freq_base_swa=90"):
        LLM(edited(converted(folder), {"rope.freq_base_swa": 90.0}))
