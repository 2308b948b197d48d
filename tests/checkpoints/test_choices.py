"""Which of several GGUF files a tag means, and which projector belongs to it."""

import gguf
import pytest
from encoders import finish

from forerun.checkpoints.gguf.choices import (
    by_label,
    choose_in_folder,
    choose_in_repository,
    gguf_names,
)
from forerun.checkpoints.gguf.pairing import projector_beside
from forerun.errors import ModelError
from forerun.model_config import ModelConfig


def files(stems):
    return gguf_names(f"{stem}.gguf" for stem in stems.split())


NAMES = files(
    """mmproj-F16 imatrix m-F16 m-BF16 m.q4_k_m m.q4_k_m-00001-of-00002 m.q4_k_m-00002-of-00002
    m-Q2_K m-UD-Q2_K Q8_0/m-Q8_0-00002-of-00002 Q8_0/m-Q8_0-00001-of-00002 a-Q5_0 b-Q5_0
    m-Q6_K-imat m_q3_k dflash-m-BF16 MTP/mtp-m-Q8_0 eagle3-m-Q4_0 dspark-m-F16"""
)


@pytest.mark.parametrize("choose", [choose_in_folder, choose_in_repository])
def test_a_tag_picks_its_files(choose):
    for tag, expected in {
        "F16": "m-F16",
        "BF16": "m-BF16",
        "Q4_K_M": "m.q4_k_m",
        "q2_k": "m-Q2_K",
        "UD-Q2_K": "m-UD-Q2_K",
        "Q3_K": "m_q3_k",
        "Q6_K": "m-Q6_K-imat",
        "b-Q5_0.gguf": "b-Q5_0",
        "Q8_0": "Q8_0/m-Q8_0-00001-of-00002 Q8_0/m-Q8_0-00002-of-00002",
        "mtp-m-Q8_0": "MTP/mtp-m-Q8_0",
    }.items():
        assert choose("repo", NAMES, tag) == files(expected)
    for label, parts in by_label(NAMES).items():
        assert choose("repo", NAMES, label) == parts
    for tag in "Q4_0", "Q4_K", "Q9":  # Only a drafter has the first.
        with pytest.raises(ModelError, match=r"from: Q8_0, a-Q5_0, b-Q5_0, BF16, F16,.* q3_k$"):
            choose("repo", NAMES, tag)


@pytest.mark.parametrize(
    ("stems", "tag", "expected"),
    [
        ("m-BF16 m-Q4_K_M m-Q8_0", "", "m-Q4_K_M"),
        ("m-BF16 m-Q8_0 dflash-m-Q4_K_M", "", "m-Q8_0"),
        ("eagle3-m-BF16 m-MXFP4 m-Q4_0", "", "m-MXFP4"),
        ("a-Q5_0 b-Q5_0", "Q5_0", "a-Q5_0"),
        ("m-Q4_0-b m-Q4_0-a", "Q4_0", "m-Q4_0-a"),
    ],
)
def test_a_repository_takes_llama_cpps_choice_where_a_folder_asks(stems, tag, expected):
    assert choose_in_repository("repo", files(stems), tag) == files(expected)
    with pytest.raises(ModelError, match="Choose one"):
        choose_in_folder("folder", files(stems), tag)


@pytest.mark.parametrize("stems", ["m mmproj-m mtp-m", "dflash-m-Q8_0"])
def test_the_only_model_needs_no_tag(stems):
    assert choose_in_folder("folder", files(stems), "") == files(stems.split()[0])


def chosen(folder, listing, model="Seer-2B-Q4_K_M", title=""):
    """Returns the stem of the model's projector. `stem=name` puts a name in a file's metadata."""
    folder.mkdir(parents=True, exist_ok=True)
    for stem, _, name in (each.partition("=") for each in listing.split()):
        writer = gguf.GGUFWriter(folder / f"{stem}.gguf", "clip")
        writer.add_name(name)
        finish(writer)
    try:
        metadata = ModelConfig({"general.name": title}, model)
        return projector_beside(folder / f"{model}.gguf", metadata).stem
    except ModelError as error:
        assert "as mmproj" in str(error)
        return None


@pytest.mark.parametrize(
    ("listing", "expected"),
    [
        ("mmproj-F32 mmproj-F16 mmproj-Q8_0 Seer-2B-BF16 mtp-Seer-2B-Q8_0", "mmproj-F16"),
        ("mmproj-model-f16 mmproj-Seer-2B-Q8_0", "mmproj-Seer-2B-Q8_0"),
        ("Other.mmproj-f16 seer_2b.BF16-mmproj", "seer_2b.BF16-mmproj"),
        ("mmproj-One-f16 mmproj-Another-f16", None),
        ("mmproj-Seer-35B-A3B-BF16", None),
        ("mmproj-Seer-2-F16", None),
        ("mmproj-F16=Seer-35B-A3B", None),
        ("mmproj-F16 Other-Q8_0", None),
        ("mmproj-F16=Other Other-Q8_0", None),
        ("mmproj-F16=Seer_2B Other-Q8_0", "mmproj-F16"),
        ("Seer-2B-F16", None),
    ],
)
def test_a_projector_is_taken_only_if_it_is_the_models(tmp_path, listing, expected):
    assert chosen(tmp_path, listing) == expected


def test_a_renamed_model_is_known_by_its_metadata(tmp_path):
    assert chosen(tmp_path, "mmproj-Seer-2B-F16", "mine", "Seer 2B") == "mmproj-Seer-2B-F16"


def test_a_repository_vouches_for_its_only_projector(tmp_path):
    snapshot = tmp_path / "models--a--b" / "snapshots" / "c"
    assert chosen(snapshot, "mmproj-Base-F16 Seer-2B-Q4_K_M") == "mmproj-Base-F16"
    assert chosen(snapshot, "Base-Q8_0") is None


def test_a_format_in_the_middle_of_a_name_does_not_hide_the_projector(tmp_path):
    model, projector = "gemma-4-E4B_q4_0-it", "gemma-4-E4B-it-mmproj"
    assert chosen(tmp_path, f"{model} {projector}", model) == projector
