"""Qwen3-VL against transformers, with the deep features that follow an image into the decoder."""

import json
import shutil

import families
import gguf
import ggufs
import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import seeing
import tiny
import torch
from projectors import ollamas_encoder, write_projector
from seeing import asking, picture

from forerun import LLM
from forerun.backends.cpu import CpuBackend
from forerun.backends.cuda.backend import CudaBackend
from forerun.config.arguments import EngineArgs
from forerun.engine import image_encoding
from forerun.engine.deployment import describe
from forerun.engine.footprint import footprint_of
from forerun.engine.image_cache import ImageCache
from forerun.engine.loading import place
from forerun.export.gguf_file import write_gguf
from forerun.graph.variants import PLAIN
from forerun.llm import engine_of
from forerun.runner.model import Model

DENSE, MOE = "deepstack", "deepstack moe"
IMAGES = [picture(), picture(23, 90, seed=1)]
QUESTION = asking("the", IMAGES[0], "otter", IMAGES[1], "went")
VOCABULARY = tiny.SIZES["vocab_size"]
SCORED = tiny.greedy(4, logprobs=1, prompt_logprobs=1)
both = pytest.mark.parametrize("name", [DENSE, MOE], ids=["dense", "moe"])


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    return {n: seeing.make_checkpoint(tmp_path_factory.mktemp("vl"), n) for n in (DENSE, MOE)}


def answer_of(model, **options):
    llm = LLM(model, mm_processor_kwargs=seeing.QWEN_PIXELS, **options)
    return tiny.answers(llm.chat(QUESTION, SCORED))


def with_tensors(folder, target, change, **settings):
    tiny.copy_checkpoint(folder, target, **settings)
    tensors = change(safetensors.torch.load_file(folder / "model.safetensors"))
    safetensors.torch.save_file(tensors, target / "model.safetensors", {"format": "pt"})
    return target


def by_input(tensors):
    """transformers saves experts by output, and the published files have them by input."""
    return {n: t.mT.contiguous() if ".experts." in n else t for n, t in tensors.items()}


def converted(folder):
    """Returns the keys and the tensors that llama.cpp's converter writes for the text model."""
    config = json.loads((folder / "config.json").read_text())
    text, name = config["text_config"], config["model_type"].replace("_", "")
    rope, layers = text["rope_parameters"], text["num_hidden_layers"]
    own = {"block_count": layers, "context_length": 1024, "embedding_length": 72}
    own |= {"feed_forward_length": 107, "attention.layer_norm_rms_epsilon": 1e-6}
    own |= {"attention.head_count": 6, "attention.head_count_kv": 2, "rope.freq_base": 500.0}
    own |= {"attention.key_length": 20, "attention.value_length": 20}
    own["rope.dimension_sections"] = [*rope["mrope_section"], 0]
    own["n_deepstack_layers"] = len(config["vision_config"]["deepstack_visual_indexes"])
    if name == "qwen3vlmoe":
        own |= {"expert_count": 11, "expert_used_count": 4, "expert_feed_forward_length": 45}
        own |= {"rope.scaling.type": "yarn", "rope.scaling.factor": 16.0}
        own["rope.scaling.original_context_length"] = 64
    keys = {f"{name}.{key}": value for key, value in own.items()}
    names, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3MOE, layers), {}
    dense_names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, layers)
    for theirs, values in safetensors.numpy.load_file(folder / "model.safetensors").items():
        theirs = theirs.replace("language_model.", "").removesuffix(".weight")
        if theirs.endswith("gate_up_proj"):
            for part, half in zip(("gate", "up"), np.split(values, 2, axis=1), strict=True):
                tensors[f"{names[theirs.replace('gate_up', part)]}.weight"] = half.copy()
        elif ".visual." not in theirs:
            tensors[f"{names.get_name(theirs) or dense_names[theirs]}.weight"] = values
    return {"general.architecture": name} | keys, tensors


@both
def test_every_row_matches_though_chunks_cut_the_images(made, name):
    llm = LLM(made[name], max_num_batched_tokens=13, max_logprobs=VOCABULARY)
    params = tiny.greedy(6, logprobs=VOCABULARY, prompt_logprobs=VOCABULARY)
    (result,) = llm.chat(QUESTION, params)
    rows = [*result.prompt_logprobs[1:], *result.outputs[0].logprobs]
    found = [[row[token].logprob for token in range(VOCABULARY)] for row in rows]
    wanted = seeing.reference_rows(made[name], name, seeing.logprobs_of(result)[0], IMAGES)
    np.testing.assert_allclose(found, wanted[:-1], atol=0.02)


@both
def test_no_hit_inside_an_image_nor_preemption_nor_a_draft_changes_a_bit(made, name):
    chats = [asking("the otter " * n, IMAGES[n % 2], "went", IMAGES[0]) for n in range(4)]
    chats, params = [*chats, asking("no image " * 4)], tiny.greedy(40, logprobs=1)
    plain = LLM(made[name], enable_prefix_caching=False)
    results = [plain.chat(each, params)[0] for each in chats]
    drafts = {"method": "ngram", "adaptive": False, "prompt_lookup_min": 1}
    drafting = LLM(made[name], speculative_config=drafts)
    cramped = LLM(made[name], max_num_batched_tokens=11, num_gpu_blocks_override=14)
    for llm in (drafting, cramped):
        assert tiny.answers(llm.chat(chats, params)) == tiny.answers(results)
    counts = tiny.metrics_of(drafting)
    assert counts["spec_decode_num_draft_tokens"] > counts["spec_decode_num_accepted_tokens"]
    assert tiny.metrics_of(cramped)["num_preemptions"] > 0
    other = asking(IMAGES[0], "a")
    (hit,), (read,) = (llm.chat(other, params) for llm in (drafting, plain))
    pad = plain.get_tokenizer().convert_tokens_to_ids("<|image_pad|>")
    assert hit.prompt_token_ids[hit.num_cached_tokens - 1 :][:2] == [pad, pad]
    assert tiny.answers([hit]) == tiny.answers([read])


@both
@pytest.mark.parametrize("options", [{}, {"n_gpu_layers": 1}], ids=["whole", "split"])
@pytest.mark.sweep()
def test_the_emulated_gpu_gives_the_same_bits(made, name, options):
    llm = LLM(made[name], max_num_batched_tokens=40, **tiny.ON_GPU, **options)
    assert tiny.answers(llm.chat(QUESTION, SCORED)) == answer_of(made[name])
    assert engine_of(llm).inputs.images.encoder.platform.name == "cuda"


@both
@pytest.mark.sweep()
def test_two_ranks_take_the_features(made, name):
    with LLM(made[name], tensor_parallel_size=2) as ranks:
        tokens, found = seeing.logprobs_of(ranks.chat(QUESTION, SCORED)[0])
    assert abs(found - seeing.reference_logprobs(made[name], name, tokens, IMAGES)).max() < 0.02


@both
@pytest.mark.sweep()
def test_text_alone_matches_with_transformers_defaults_too(made, name, tmp_path):
    families.check_folder(made[name])
    text = json.loads((made[name] / "config.json").read_text())["text_config"]
    for key in ("rope_parameters", "rms_norm_eps", "num_experts_per_tok"):
        text.pop(key, None)
    bare = tiny.copy_checkpoint(made[name], tmp_path / "bare", text_config=text)
    families.assert_matches(bare, families.reference(bare))


def test_a_step_of_text_runs_the_plain_graph(made, monkeypatch):
    llm, steps, run = LLM(made[DENSE]), [], CpuBackend.run
    llm.chat(QUESTION, tiny.greedy(1))
    monkeypatch.setattr(CpuBackend, "run", lambda *a: steps.append(a[1]) or run(*a))
    llm.chat(asking("no image"), tiny.greedy(2))
    assert steps and all(step.variant == PLAIN and not step.inputs for step in steps)


@pytest.mark.parametrize("width", [45, 36, 72], ids=["plain", "square gate", "square down"])
@pytest.mark.sweep("plain")
def test_experts_may_be_stored_by_input(made, tmp_path, width):
    def resized(tensors):
        generator = torch.Generator().manual_seed(0)
        for key in [each for each in tensors if ".experts." in each]:
            shape = (11, 72, width) if "down" in key else (11, 2 * width, 72)
            tensors[key] = torch.randn(shape, generator=generator) / 8
        return tensors

    saved = with_tensors(made[MOE], tmp_path / "saved", resized)
    published = with_tensors(saved, tmp_path / "published", by_input)
    options = {"hf_overrides": {"moe_intermediate_size": width}}
    assert answer_of(published, **options) == answer_of(saved, **options)


@pytest.mark.sweep()
def test_so_may_experts_in_fp8_with_their_tiles_scales(made, tmp_path):
    def in_fp8(tensors):
        generator = torch.Generator().manual_seed(0)
        for key in [each for each in tensors if ".experts." in each]:
            tiles = [-(-size // 32) for size in tensors[key].shape[1:]]
            tensors[f"{key}_scale_inv"] = 0.5 + torch.rand(11, *tiles, generator=generator)
            tensors[key] = tensors[key].to(torch.float8_e4m3fn)
        return tensors

    scheme = {"quant_method": "fp8", "weight_block_size": [32, 32]}
    saved = with_tensors(made[MOE], tmp_path / "saved", in_fp8, quantization_config=scheme)
    assert answer_of(with_tensors(saved, tmp_path / "published", by_input)) == answer_of(saved)


@both
def test_llama_cpps_files_and_ollamas_give_the_folders_bits(made, name, tmp_path):
    folder, (keys, tensors) = made[name], converted(made[name])
    architecture, wanted = keys["general.architecture"], answer_of(folder)
    write_projector(folder, tmp_path / "mmproj.gguf")
    assert answer_of(ggufs.write(tmp_path / "m.gguf", keys, tensors), tokenizer=folder) == wanted
    seen_keys, seen = ollamas_encoder(folder, architecture, tmp_path)
    own = dict.fromkeys(("n_deepstack_layers", "expert_feed_forward_length"))
    own["rope.dimension_sections"] = None
    own["rope.mrope_section"] = keys[f"{architecture}.rope.dimension_sections"][:3]
    own |= {"vision.shortest_edge": 1024, "vision.longest_edge": 4096, "norm_top_k_prob": True}
    keys |= seen_keys | {f"{architecture}.{key}": value for key, value in own.items()}
    llm = LLM(ggufs.write(tmp_path / "blob", keys, tensors | seen), tokenizer=folder)
    assert tiny.answers(llm.chat(QUESTION, SCORED)) == wanted


@both
@pytest.mark.sweep("moe")
def test_our_own_file_has_the_converters_keys_and_tensors(made, name, tmp_path):
    folder = shutil.copytree(made[name], tmp_path / "m")
    keys, tensors = converted(folder)
    ours = families.exported(folder)
    again = tmp_path / "again.gguf"
    write_gguf(Model.to_generate(ours), "float32", {}, again, 1)
    for own_keys, own in map(ggufs.contents, (ours, again)):
        for key in [each for each in keys if "feed_forward" not in each or name == DENSE]:
            assert own_keys[key] == pytest.approx(keys[key]), key
        assert own.keys() == tensors.keys()
        assert all(np.array_equal(own[key], tensors[key]) for key in own)


def test_a_file_without_sections_has_the_published_ones(made, tmp_path):
    keys, tensors = converted(made[DENSE])
    path = ggufs.write(tmp_path / "m.gguf", keys, tensors)
    options = {"tokenizer": made[DENSE], "mmproj": write_projector(made[DENSE], tmp_path / "eyes")}
    bare = LLM(families.edited(path, {"rope.dimension_sections": None}), **options)
    assert engine_of(bare).inputs.images.encoder.vision.rules.sections == (24, 20, 20)
    with pytest.raises(ValueError, match=r"dimension_sections=\[4, 3, 2, 1\] is not supported"):
        LLM(families.edited(path, {"rope.dimension_sections": [4, 3, 2, 1]}), **options)


def test_a_projector_with_other_features_is_refused(made, tmp_path):
    path = ggufs.write(tmp_path / "m.gguf", *converted(made[DENSE]))
    keys, tensors = ggufs.contents(write_projector(made[DENSE], tmp_path / "eyes.gguf"))
    shallow = {name: each for name, each in tensors.items() if "deepstack" not in name}
    unmarked = keys | {"clip.vision.is_deepstack_layers": [False] * 4}  # as Qwen3.5's are
    for number, (contents, cause) in enumerate([
        ((unmarked, shallow), "projector of another model"),
        ((keys, shallow), r"v\.deepstack\.\d.* is missing"),
        ((keys, tensors | {"v.deepstack.0.fc3.bias": tensors["mm.0.bias"]}), "fc3.bias is not"),
    ]):  # fmt: skip
        mmproj = ggufs.write(tmp_path / f"{number}.gguf", *contents)
        with pytest.raises(ValueError, match=cause):
            LLM(path, tokenizer=made[DENSE], mmproj=mmproj)


@pytest.mark.parametrize(
    ("blocks", "interleaves", "cause"),
    [
        ([0, 1], True, "no use for the tensor model.visual.deepstack_merger_list.2"),
        ([0, 1, 4], True, "does not fit 4 blocks"),
        ([0, 1, 1], True, "different blocks"),
        ([0, 1, 2], False, "mrope_interleaved=False"),
    ],
)
def test_an_encoder_that_would_misread_is_refused(made, tmp_path, blocks, interleaves, cause):
    config = json.loads((made[DENSE] / "config.json").read_text())
    config["vision_config"]["deepstack_visual_indexes"] = blocks
    config["text_config"]["rope_parameters"]["mrope_interleaved"] = interleaves
    llm = LLM(tiny.copy_checkpoint(made[DENSE], tmp_path / "m", **config))
    with pytest.raises(ValueError, match=cause):
        llm.chat(QUESTION)


def test_an_encoder_runs_without_a_tensor_that_the_user_names(made, tmp_path):
    extra = {"model.visual.extra.weight": torch.ones(4)}
    folder = with_tensors(made[DENSE], tmp_path / "m", lambda tensors: tensors | extra)
    with pytest.raises(ValueError, match=r"no use for the tensor model\.visual\.extra"):
        answer_of(folder)
    overrides = {"ignored_tensors": ["model.visual.extra.*"]}
    assert answer_of(folder, hf_overrides=overrides) == answer_of(made[DENSE])


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        (DENSE, "use_sliding_window", True),
        (DENSE, "num_experts", 4),
        (MOE, "norm_topk_prob", False),
        (MOE, "shared_expert_intermediate_size", 8),
    ],
)
def test_a_setting_that_it_lacks_is_refused(made, tmp_path, name, key, value):
    with pytest.raises(ValueError, match=f"{key}={value} is not supported"):
        LLM(tiny.copy_checkpoint(made[name], tmp_path / "m", **{key: value}))


def test_a_video_is_refused(made):
    llm = LLM(made[DENSE])
    for part in {"type": "video", "video": IMAGES}, {"type": "video_url", "video_url": {"url": ""}}:
        with pytest.raises(ValueError, match=r"only text parts and images, got .*video"):
            llm.chat([{"role": "user", "content": [part]}])
    with pytest.raises(ValueError, match=r"multi_modal_data must be \{'image'"):
        llm.generate({"prompt": "a", "multi_modal_data": {"video": IMAGES}})


@pytest.mark.sweep()
def test_a_gpu_keeps_room_for_the_features(made):
    def taken(**options):
        options |= {"max_num_batched_tokens": 256, "num_gpu_blocks_override": 64} | tiny.ON_GPU
        deployment = describe(EngineArgs(made[DENSE], **options))
        placement = place(deployment, 1 << 30)
        own = footprint_of(deployment, placement).gpu_bytes
        if not isinstance(deployment.vision, str):
            own -= deployment.vision.bytes_on(placement.encoder_platform)
        backend = tiny.runner_of(LLM(made[DENSE], **options)).backend
        assert isinstance(backend, CudaBackend)
        return np.array([own, backend.device_bytes])

    foreseen, used = taken() - taken(limit_mm_per_prompt={"image": 0})
    assert foreseen >= used >= 4 * 256 * 72 * 4  # It also foresees programs that are not yet built.


def test_no_image_is_encoded_ahead_while_many_rows_wait(made, monkeypatch):
    question, held = asking(*(picture(seed=seed) for seed in range(4))), []
    advance = image_encoding.ImageEncoder.advance

    def unhurried(self, running, _):
        limits = advance(self, running, 60)
        held.append(len(self.rows))
        return limits

    monkeypatch.setattr(image_encoding.ImageEncoder, "advance", unhurried)
    wanted = tiny.answers(LLM(made[DENSE], max_num_batched_tokens=2).chat(question, SCORED))
    assert max(held) > 1
    held.clear()
    monkeypatch.setattr(image_encoding, "ROW_BYTES", 1)
    assert tiny.answers(LLM(made[DENSE], max_num_batched_tokens=2).chat(question, SCORED)) == wanted
    assert max(held) == 1


def test_rows_that_overfill_the_cache_leave_the_others_there():
    cache = ImageCache(10)
    cache.put("small", 1, 4)
    cache.put("large", 2, 11)
    assert (cache.get("small"), cache.get("large")) == (1, None)
