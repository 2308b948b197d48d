"""SmolLM3 against transformers."""

import pytest
import tiny
from families import check_folder, check_gguf, exported

from forerun import LLM

USUAL = {"kind": "smollm3", "num_hidden_layers": 5}


@pytest.mark.parametrize("settings", [{}, tiny.YARN], ids=["plain", "yarn"])
def test_from_each_kind_of_file(tmp_path, settings):
    folder = tiny.make_checkpoint(tmp_path, **USUAL | settings)
    check_folder(folder)
    check_gguf(folder, interleaves=True)


@pytest.mark.parametrize(
    ("settings", "refusal"),
    [
        ({"no_rope_layers": [0, 1, 1, 0, 0]}, "cannot hold"),
        ({"use_sliding_window": True, "sliding_window": 19}, "sliding_window"),
    ],
)
def test_what_gguf_cannot_hold(tmp_path, settings, refusal):
    folder = tiny.make_checkpoint(tmp_path, **USUAL | settings)
    check_folder(folder)
    with pytest.raises(ValueError, match=refusal):
        exported(folder)


def test_a_config_may_leave_out_the_lists_but_not_cut_them_short(tmp_path):
    folder = tiny.make_checkpoint(tmp_path / "made", **USUAL, no_rope_layer_interval=2)
    lists = ["no_rope_layers", "layer_types", "rope_parameters"]
    check_folder(tiny.copy_checkpoint(folder, tmp_path / "bare", drop=lists))
    with pytest.raises(ValueError, match="for each of 5 layers"):
        LLM(tiny.copy_checkpoint(folder, tmp_path / "short", no_rope_layers=[1]))
