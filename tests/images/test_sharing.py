"""An image holds up no other request, can be aborted, and takes no memory while it waits."""

import gc
import weakref

import pytest
import seeing
import tiny
from seeing import asking, picture

from forerun import LLM
from forerun.backends import sliced
from forerun.chat.conversation import Conversation
from forerun.engine import images
from forerun.llm import engine_of
from forerun.runner.vision import VisionRunner

SCORED = tiny.greedy(4, logprobs=1)


@pytest.fixture
def slices(monkeypatch):
    """Makes the slices tiny, and lists the rows of the block that each belongs to."""
    run, cut = [], sliced.SlicedBackend._slices

    def listed(self, rows):
        for tasks in cut(self, rows):
            run.append(rows)
            yield tasks

    monkeypatch.setattr(sliced, "SLICE_PRODUCTS", 1)
    monkeypatch.setattr(sliced.SlicedBackend, "_slices", listed)
    return run


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    name = next(each for each in seeing.FAMILIES if "qwen" in each)
    folder = seeing.make_checkpoint(tmp_path_factory.mktemp("qwen"), name)
    return LLM(folder, mm_processor_kwargs={"min_pixels": 64, "max_pixels": 40_000})


def added(engine, messages, params):
    request = engine.inputs.request(
        engine.chat_inputs.prompt(Conversation(messages)), params, object()
    )
    engine.add_requests([request])
    return request


def test_slices_change_no_bit(seer, request):
    encoder = engine_of(LLM(seer[1], num_threads=3)).inputs.images.encoder
    pieces = [encoder.vision.cut(picture(*size)).pieces[-1] for size in [(3, 3), (90, 70)]]
    whole = [seeing.encoded(encoder, each) for each in pieces]
    slices = request.getfixturevalue("slices")
    assert all(map(tiny.same_bits, whole, [seeing.encoded(encoder, each) for each in pieces]))
    assert len(slices) > 20


def test_a_reset_forgets_the_image_of_an_answer_that_ended_at_once(qwen, slices):
    for _ in range(2):
        qwen.reset_prefix_cache()
        slices.clear()
        qwen.chat(asking(picture(16, 16), "again"), tiny.greedy(1))
        assert slices


def test_text_and_a_small_image_pass_a_large_one_and_an_abort_ends_it(qwen, slices, monkeypatch):
    chats, engine = [asking("text"), asking(picture(16, 16), "small")], engine_of(qwen)
    wanted = tiny.answers(qwen.chat(chats, SCORED))
    qwen.reset_prefix_cache()
    slices.clear()
    begin, endless = VisionRunner.begin, []

    def never_ending():
        while True:
            endless.append(None)
            yield

    monkeypatch.setattr(
        VisionRunner, "begin", lambda *a: never_ending() if len(a[1]) > 100 else begin(*a)
    )
    large, results = added(engine, asking(picture(200, 200), "large"), SCORED), {}
    while not endless:
        assert not engine.step()
    others = [added(engine, each, SCORED) for each in chats]
    while len(results) < 2:
        results.update(engine.step())
    assert tiny.answers([results[each] for each in others]) == wanted
    engine.abort([large])
    count = len(endless)
    assert engine.step()[0].output.outputs[0].finish_reason == "abort"
    assert len(endless) == count and not engine.has_work and tiny.is_idle(qwen)


def test_an_image_that_cannot_be_encoded_fails_only_its_request(qwen, monkeypatch):
    def refuse(*_):
        raise MemoryError("could not reserve 9 GB")

    monkeypatch.setattr(VisionRunner, "begin", refuse)
    engine, results = engine_of(qwen), {}
    image, text = (added(engine, asking(each), SCORED) for each in (picture(seed=7), "text"))
    while engine.has_work:
        results.update(engine.step())
    assert "could not reserve 9 GB" in results[image].outputs[0].stop_reason
    assert results[text].outputs[0].finish_reason == "length"


@pytest.mark.parametrize("is_url", [True, False])
def test_a_waiting_request_holds_no_resized_pixels(smolvlm, monkeypatch, is_url):
    icon = picture(4, 4)
    url = {"type": "image_url", "image_url": seeing.data_url(seeing.saved(icon))}
    messages = [{"role": "user", "content": [url]}] if is_url else asking(icon)
    wanted = tiny.answers(LLM(smolvlm).chat(messages, SCORED))
    monkeypatch.setattr(images, "PIXEL_BYTES", 0)
    monkeypatch.setattr(images, "ROW_BYTES", 0)
    engine, made = engine_of(LLM(smolvlm)), []
    vision = engine.inputs.images.encoder.vision

    def watched(image, cut=vision.cut):
        result = cut(image)
        made.extend(map(weakref.ref, result.pieces))
        return result

    monkeypatch.setattr(vision, "cut", watched)
    request, results = added(engine, messages, SCORED), {}
    gc.collect()
    assert made and all(each() is None for each in made)
    icon.close()
    while engine.has_work:
        results.update(engine.step())
    assert tiny.answers([results[request]]) == wanted
