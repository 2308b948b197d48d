"""Models that read images, against transformers, and the promise of exactness with images."""

import numpy as np
import peft
import pytest
import seeing
import tiny
import torch
import transformers
from seeing import asking, picture

from forerun import LLM, BeamSearchParams, LoRARequest, native
from forerun.llm import engine_of
from forerun.runner.vision import VisionRunner

SCORED = tiny.greedy(6, logprobs=0, prompt_logprobs=0)


@pytest.fixture
def encoded(monkeypatch):
    """Lists the pieces that are encoded."""
    pieces, begin = [], VisionRunner.begin
    monkeypatch.setattr(VisionRunner, "begin", lambda *a: pieces.append(a[1]) or begin(*a))
    return pieces


def test_logprobs_match(seer):
    name, folder = seer
    images = [picture(), picture(23, 90, seed=1)]
    (result,) = LLM(folder).chat(asking("the", images[0], "otter", images[1], "went"), SCORED)
    tokens, found = seeing.logprobs_of(result)
    assert abs(found - seeing.reference_logprobs(folder, name, tokens, images)).max() < 0.02


def test_an_image_of_any_size_is_cut_as_transformers_cuts_it(seer):
    name, folder = seer
    vision = engine_of(LLM(folder)).inputs.images.encoder.vision
    processor = getattr(transformers, seeing.FAMILIES[name][3][0]).from_pretrained(folder)
    for size in [(3, 3), (300, 2), (2, 300), *np.random.default_rng(0).integers(1, 150, (20, 2))]:
        image = picture(*size)
        patches = [vision.inputs(piece)["patches"] for piece in vision.cut(image).pieces]
        wanted = processor([image], return_tensors="np")["pixel_values"]
        found = np.concatenate(patches).ravel()
        if name.startswith("gemma4"):  # Its processor pads, and its model rescales.
            wanted = 2 * wanted.ravel()[: found.size] - 1
        assert np.allclose(np.sort(found), np.sort(wanted.ravel()), atol=1e-6), size


def test_no_batch_chunk_hit_or_draft_changes_a_bit(seer, monkeypatch):
    _, folder = seer
    chats = [asking("the otter " * seed, picture(seed=seed % 2), "went") for seed in (0, 1, 1, 4)]
    chats += [asking("no image"), asking(picture(), picture(seed=1), "two")]
    params = tiny.greedy(20, logprobs=1)
    plain = LLM(folder, enable_prefix_caching=False, num_threads=1)
    wanted = tiny.answers([plain.chat(each, params)[0] for each in chats])
    monkeypatch.setenv("FORERUN_ISA", native.core().supported_isas()[-1])
    drafts = {"method": "ngram", "adaptive": False, "prompt_lookup_min": 1}
    cramped = {"max_num_batched_tokens": 11, "max_num_seqs": 4, "num_gpu_blocks_override": 42}
    for llm in (LLM(folder, speculative_config=drafts), LLM(folder, **cramped)):
        assert tiny.answers(llm.chat(chats * 2, params)) == wanted * 2
        assert tiny.is_idle(llm)


def test_a_follow_up_encodes_nothing_and_another_image_hits_only_the_text_before(seer, encoded):
    llm, lead = LLM(seer[1]), "x" * 40
    first = asking(lead, picture(), "y" * 40)
    length, count = len(llm.chat(first, tiny.greedy(1))[0].prompt_token_ids), len(encoded)
    later = [{"role": "assistant", "content": "a"}, *asking("and then?")]
    (result,) = llm.chat(first + later, tiny.greedy(1))
    assert result.num_cached_tokens > length - 32
    llm.chat(asking("elsewhere", picture()), tiny.greedy(1))
    assert len(encoded) == count > 0
    other = picture()
    other.putpixel((25, 18), (0, 0, 0))
    (result,) = llm.chat(asking(lead, other, "y" * 40), tiny.greedy(1))
    assert result.num_cached_tokens <= 64
    assert len(encoded) == 2 * count


def test_a_historys_images_are_not_decoded_again(smolvlm, monkeypatch):
    part = {"type": "image_url", "image_url": seeing.data_url(seeing.saved(picture()))}
    llm, messages = LLM(smolvlm), [{"role": "user", "content": [part]}]
    wanted = tiny.answers(llm.chat(messages, SCORED))
    monkeypatch.setattr("forerun.engine.images.read_image", None)
    assert tiny.answers(llm.chat(messages, SCORED)) == wanted


@pytest.mark.sweep("qwen")
def test_an_adapter_and_an_image_share_a_step(seer, tmp_path):
    model = transformers.AutoModelForImageTextToText.from_pretrained(seer[1])
    settings = peft.LoraConfig(
        target_modules=r".*_model.layers.*down_proj", init_lora_weights=False
    )
    peft.get_peft_model(model, settings).save_pretrained(tmp_path)
    llm, adapters = LLM(seer[1], enable_lora=True), [LoRARequest("a", 1, tmp_path), None]
    chats = [asking("a"), asking(picture())]
    alone = [llm.chat(c, SCORED, lora_request=a)[0] for c, a in zip(chats, adapters, strict=True)]
    assert tiny.answers(llm.chat(chats, SCORED, lora_request=adapters)) == tiny.answers(alone)


@pytest.mark.sweep("qwen")
def test_an_adapter_of_the_encoder_too_is_not_half_applied(seer, tmp_path):
    model = transformers.AutoModelForImageTextToText.from_pretrained(seer[1])
    names = [n for n, each in model.named_modules() if type(each).__name__ == "Linear"]
    settings = peft.LoraConfig(
        target_modules=[n for n in names if "mlp" in n], init_lora_weights=False
    )
    peft.get_peft_model(model, settings).save_pretrained(tmp_path)
    llm, adapter = LLM(seer[1], enable_lora=True), LoRARequest("a", 1, tmp_path)
    assert llm.chat(asking("a"), SCORED, lora_request=adapter)[0].finished
    with pytest.raises(ValueError, match="changes the image encoder too"):
        llm.chat(asking(picture()), SCORED, lora_request=adapter)


def test_a_raw_prompt_and_beams_take_images(smolvlm):
    llm, image = LLM(smolvlm), picture()
    (chat,) = llm.chat(asking(image, "what?"), SCORED)
    prompt = {"prompt": chat.prompt.removeprefix("<s>"), "multi_modal_data": {"image": image}}
    assert tiny.answers(llm.generate(prompt, SCORED)) == tiny.answers([chat])
    (beams,) = llm.beam_search(prompt, BeamSearchParams(1, 6, ignore_eos=True))
    assert beams.sequences[0].tokens[-6:] == chat.outputs[0].token_ids
    with pytest.raises(ValueError, match="<image> once for each of its 1 images, and has it 0"):
        llm.generate(prompt | {"prompt": "what?"})


def test_a_users_text_makes_no_placeholder(smolvlm):
    llm = LLM(smolvlm)
    plain, typed = (llm.chat(asking(picture(), text), SCORED)[0] for text in ("a", "<image>"))
    token = llm.get_tokenizer().convert_tokens_to_ids("<image>")
    assert typed.prompt_token_ids.count(token) == plain.prompt_token_ids.count(token)


def test_a_template_of_plain_strings_gets_the_placeholder(seer):
    name, folder = seer
    (result,) = LLM(folder, chat_template=tiny.TEMPLATE).chat(asking("a", picture(), "b"), SCORED)
    assert f"a{seeing.marker_of(seeing.FAMILIES[name][0])}b" in result.prompt


@pytest.mark.parametrize(
    ("options", "count", "cause"),
    [
        ({"limit_mm_per_prompt": {"image": 0}}, 1, "limit_mm_per_prompt allows none"),
        ({"limit_mm_per_prompt": {"image": 1}}, 2, "2 images, and limit_mm_per_prompt allows 1"),
        ({"mm_processor_kwargs": {"image_std": "a"}}, 1, "image_std"),
        ({}, 100, "the first 7 images fill that"),
    ],
)
def test_images_that_cannot_be_read_leave_text_working(smolvlm, options, count, cause):
    llm = LLM(smolvlm, **options)
    with pytest.raises(ValueError, match=cause):
        llm.chat(asking(*[picture()] * count, "a"))
    assert llm.chat(asking("a"), tiny.greedy(2))[0].outputs[0].token_ids


def test_a_text_model_says_what_it_can_do(llm):
    with pytest.raises(ValueError, match=r"cannot read images.* can only generate text"):
        llm.chat(asking(picture(), "a"))


@pytest.mark.sweep("^$")
@pytest.mark.parametrize("splits", [False, True])
def test_the_real_smolvlm_matches(splits):
    name, image = "HuggingFaceTB/SmolVLM-256M-Instruct", picture(900, 200)
    llm = LLM(name, mm_processor_kwargs={"do_image_splitting": splits})
    (result,) = llm.chat(asking(image, "What is this?"), SCORED)
    tokens, found = seeing.logprobs_of(result)
    processor = transformers.AutoProcessor.from_pretrained(name, do_image_splitting=splits)
    parts = [{"type": "image"}, {"type": "text", "text": "What is this?"}]
    text = processor.apply_chat_template(
        [{"role": "user", "content": parts}], add_generation_prompt=True
    )
    inputs = processor(text=text, images=[image], return_tensors="pt")
    assert inputs["input_ids"][0].tolist() == result.prompt_token_ids
    model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    with torch.inference_mode():
        logits = model(torch.tensor([tokens]), pixel_values=inputs["pixel_values"]).logits[0]
    assert logits[-7:-1].argmax(-1).tolist() == tokens[-6:]
    wanted = logits.log_softmax(-1)[range(len(tokens) - 1), tokens[1:]].numpy()
    assert abs(found - wanted)[-12:].max() < 0.02
