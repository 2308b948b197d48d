"""GGUF models with their projector files."""

import gguf
import ggufs
import numpy as np
import pytest
import seeing
import tiny
from mock_hub import MockHub
from projectors import ollamas_encoder, write_projector
from seeing import asking, picture

from forerun import LLM
from forerun.cli.main import main
from forerun.llm import engine_of


def write_model(folder, path):
    if "qwen4" in (folder / "config.json").read_text():
        pytest.skip("Forerun does not write its GGUF files")
    assert main(["quantize", str(folder), "-o", str(path), "-q", "q8_0"]) == 0
    return path


def rows_of(llm):
    encoder = engine_of(llm).inputs.images.encoder
    pieces = encoder.vision.cut(picture()).pieces
    return np.concatenate([seeing.encoded(encoder, piece) for piece in pieces])


def test_a_projector_beside_the_model_gives_the_folders_rows(seer, tmp_path):
    name, folder = seer
    write_projector(folder, tmp_path / "mmproj-F32.gguf", swaps=name == "smolvlm")
    limits = {"min_pixels": 1024, "max_pixels": 4096, "max_soft_tokens": 70}
    llm = LLM(write_model(folder, tmp_path / "m.gguf"), mm_processor_kwargs=limits)
    assert tiny.same_bits(rows_of(llm), rows_of(LLM(folder)))
    question, params = asking("a", picture(), "b"), tiny.greedy(1, logprobs=0, prompt_logprobs=0)
    found, wanted = (
        seeing.logprobs_of(each.chat(question, params)[0])[1][:-1] for each in (llm, LLM(folder))
    )
    assert np.median(abs(found - wanted)) < 0.03 and abs(found - wanted).max() < 0.3


@pytest.mark.sweep("qwen", "small")
def test_an_encoder_inside_ollamas_file(seer, tmp_path):
    """The file is laid out as Ollama 0.24's converter writes these checkpoints."""
    name, folder = seer
    if name == "smolvlm":
        pytest.skip("Ollama has no converter for it")
    keys, _ = ggufs.contents(write_model(folder, tmp_path / "m.gguf"))
    tensors = {
        t.name: (t.data, t.tensor_type) for t in gguf.GGUFReader(tmp_path / "m.gguf").tensors
    }
    seen_keys, seen = ollamas_encoder(folder, keys["general.architecture"], tmp_path)
    limits = {"min_pixels": 1024, "max_pixels": 4096, "max_soft_tokens": 70}
    blob = ggufs.write(tmp_path / "blob", keys | seen_keys, tensors | seen)
    llm = LLM(blob, mm_processor_kwargs=limits)
    assert tiny.same_bits(rows_of(llm), rows_of(LLM(folder)))
    answers = (each.generate("a", tiny.greedy(4)) for each in (llm, LLM(tmp_path / "m.gguf")))
    assert tiny.answers(next(answers)) == tiny.answers(next(answers))


def test_a_missing_or_foreign_projector_leaves_text_working(smolvlm, tmp_path):
    model = write_model(smolvlm, tmp_path / "m.gguf")
    with pytest.raises(ValueError, match="no projector file"):
        LLM(model).chat(asking(picture()))
    foreign = write_projector(smolvlm, tmp_path / "mmproj.gguf", width=80)
    llm = LLM(model)
    assert llm.generate("a", tiny.greedy(1))
    with pytest.raises(ValueError, match="projector of another model"):
        llm.chat(asking(picture()))
    with pytest.raises(ValueError, match="projector of another model"):
        LLM(model, mmproj=foreign)
    own = write_projector(smolvlm, tmp_path / "eyes.gguf")
    assert LLM(model, mmproj=own).chat(asking(picture()), tiny.greedy(1))


def test_a_download_brings_the_projector(smolvlm, tmp_path):
    (tmp_path / "repo").mkdir()
    write_model(smolvlm, tmp_path / "repo" / "m-Q8_0.gguf")
    write_projector(smolvlm, tmp_path / "repo" / "mmproj-Base-F32.gguf")
    picture().save(tmp_path / "a.png")
    hub = MockHub(tmp_path, {"a/gguf": tmp_path / "repo"})
    flags = ["--image", str(tmp_path / "a.png"), "--max-tokens", "1"]
    assert hub.forerun("generate", "a/gguf:Q8_0", "what?", *flags).returncode == 0
    hub.stop()
    assert hub.downloaded == ["m-Q8_0.gguf", "mmproj-Base-F32.gguf"]
