"""Against llama.cpp itself. `make test-peer` builds it; without it these are skipped."""

import ctypes
import random
from functools import partial

import ggufs
import numpy as np
import pytest
import tiny

from forerun import LLM
from forerun.checkpoints.gguf.naming import ENDING_TOKENS, INFILL_TOKENS, OTHER_ENDING_TOKENS
from forerun.cli.main import main
from forerun.evaluation import llama_cpp as peer
from forerun.evaluation import quality
from forerun.llm import engine_of
from forerun.quantization.ggml import NUMBERS, TYPES
from forerun.text.loading import load_tokenizer
from forerun.text.splitting import SPLITTINGS

llama_cpp = pytest.importorskip("llama_cpp")

TOKENS = tiny.random_tokens(100)
PIECES = [
    *["the", "Otter", "HTTP", "camelCase", "'s", "'LL", "'d", "1", "23", "4567", "٣٤", "½", "é"],
    *["Привет", "日本語", "नमस्ते", "🙂", "...", "?!", "/", "_", "$", "(", "\u00a0", "\u3000"],
    *[" ", " ", " ", "  ", "\t", "\n", "\n\n", "\r\n"],
]


def quantized(model, path, quantization):
    assert main(["quantize", str(model), "-q", quantization, "-o", str(path)]) == 0
    return path


@pytest.mark.parametrize("quantization", ["q4_0", "q8_0"])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_it_runs_our_files(tmp_path, family, quantization):
    settings = tiny.FAMILIES[family] | tiny.ROUND_SIZES
    if family == "gemma3":
        settings["query_pre_attn_scalar"] = settings["head_dim"]
    elif "sliding_window" in settings:
        settings["sliding_window"] = 500  # llama.cpp has no window in these families.
    if family == "phi3":
        settings |= tiny.longrope(12, partial_rotary_factor=0.75)
    path = quantized(tiny.make_checkpoint(tmp_path, **settings), tmp_path / "m.gguf", quantization)
    theirs = np.concatenate(
        list(peer.LlamaCpp(peer.LlamaCpp.load(path), 2, 1024).logits(TOKENS, 0))
    )
    ours = tiny.logits_of(LLM(path), TOKENS)
    assert np.sqrt(np.mean((ours - theirs) ** 2)) < 0.06 * ours.std()


@pytest.mark.parametrize("family", tiny.EXPERT_FAMILIES | tiny.HYBRID_FAMILIES)
def test_it_runs_our_files_of_experts_and_hybrids(tmp_path, family):
    settings = tiny.in_round_sizes(family) | {"mlp_only_layers": []}
    if family == "mixtral":
        settings["sliding_window"] = None
    if family == "gpt_oss":  # llama.cpp rounds YaRN's ramp, whatever the model asks for.
        settings |= tiny.rope("default")
    path = quantized(tiny.make_checkpoint(tmp_path, **settings), tmp_path / "m.gguf", "q8_0")
    theirs = next(peer.LlamaCpp(peer.LlamaCpp.load(path), 2, 1024).logits(TOKENS, 0))
    tiny.assert_near_though_rounded(
        tiny.logits_of(LLM(path), TOKENS), theirs, tmp_path, TOKENS, 0.06
    )


@pytest.mark.parametrize("splitting", dict.fromkeys(SPLITTINGS.values()))
def test_pre_tokenizers_agree(tmp_path, llama, splitting):
    """The vocabulary is trained without any cutting, so that a wrong cut changes the tokens."""
    rng = random.Random(0)
    # llama.cpp knows the case of ASCII letters only; we follow the original tokenizers.
    goes_by_case = "Lu" in splitting.patterns[0]
    pieces = [each for each in PIECES if each.isascii() or not goes_by_case]
    if splitting in (SPLITTINGS["deepseek-coder"], SPLITTINGS["deepseek-llm"]):
        pieces.remove("\u3000")  # llama.cpp leaves this space out of the Asian range.
    texts = ["".join(rng.choices(pieces, k=rng.randint(1, 14))) for _ in range(1500)]
    tiny.byte_tokenizer(4000, texts, cuts=False).save(str(tmp_path / "tokenizer.json"))

    def edit(writer, name):
        ggufs.add_tokenizer(writer, tmp_path)
        writer.add_tokenizer_pre(name)
        del writer.kv_data[0]["tokenizer.ggml.add_bos_token"]

    for number, name in enumerate(name for name, each in SPLITTINGS.items() if each == splitting):
        path = ggufs.convert(llama, tmp_path / name, edit=partial(edit, name=name))
        ours = load_tokenizer(path)
        theirs = llama_cpp.Llama(str(path), vocab_only=True, verbose=False)
        for text in texts[:200] if number else texts:
            assert ours.encode(text) == theirs.tokenize(text.encode()), (name, text)


def test_mistyped_markers_are_repaired_alike(tmp_path, llama):
    for number, text in enumerate(sorted(ENDING_TOKENS | OTHER_ENDING_TOKENS | INFILL_TOKENS)):
        edit = partial(ggufs.rename_last_token, text=text)
        path = ggufs.convert(llama, tmp_path / str(number), edit=edit)
        ours, theirs = LLM(path), llama_cpp.Llama(str(path), vocab_only=True, verbose=False)
        tokens = theirs.tokenize(f"a{text}".encode(), special=True)
        assert ours.get_tokenizer().encode(f"a{text}") == tokens
        is_ending = llama_cpp.llama_vocab_is_eog(theirs._model.vocab, tokens[-1])
        assert (tokens[-1] in engine_of(ours).inputs.eos_tokens) == is_ending, text


@pytest.fixture(scope="module")
def original(smol, tmp_path_factory):
    return peer.exported(LLM(smol, dtype="float32"), tmp_path_factory.mktemp("smol") / "f32.gguf")


@pytest.fixture(scope="module")
def windows(smol):
    text = tiny.public_data("wikitext2-sample.txt").read_text()
    return quality.text_windows(load_tokenizer(smol), text, 4096, quality.WINDOW)


def scorer(model, **options):
    return quality.scorer_of(tiny.runner_of(LLM(model, **options)))


def test_the_real_tokenizer_agrees(smol, original):
    text = tiny.public_data("wikitext2-sample.txt").read_text()[:50_000] + "".join(PIECES)
    theirs = llama_cpp.Llama(str(original), vocab_only=True, verbose=False).tokenize(text.encode())
    assert load_tokenizer(original).encode(text) == load_tokenizer(smol).encode(text) == theirs


@pytest.mark.parametrize("kind", ["Q4_K_M", "Q5_K_M", "Q6_K"])
def test_perplexity_of_its_files(original, windows, tmp_path, kind):
    path = peer.quantize(original, tmp_path / "m.gguf", kind)
    cost = quality.measure(
        scorer(path), peer.LlamaCpp(peer.LlamaCpp.load(path), 2, 512).logits, windows
    )
    print(kind, cost)
    assert cost.perplexity == pytest.approx(cost.reference_perplexity, rel=0.01)
    assert tiny.runner_of(LLM(path)).packed.size < 1.15 * path.stat().st_size


def test_our_q4_0_is_closer_to_the_original(smol, original, windows, tmp_path):
    files = quantized(smol, tmp_path / "a", "q4_0"), peer.quantize(original, tmp_path / "b", "Q4_0")
    ours, theirs = (quality.measure(scorer(path), scorer(smol), windows) for path in files)
    print(ours, theirs, [path.stat().st_size for path in files])
    assert ours.kl_divergence < theirs.kl_divergence
    assert files[0].stat().st_size <= 1.02 * files[1].stat().st_size


def test_our_int8_cache_costs_about_as_much_as_its_q8_0(original, windows):
    model = peer.LlamaCpp.load(original)
    ours = quality.measure(scorer(original, kv_cache_dtype="int8"), scorer(original), windows)
    caches = (peer.LlamaCpp(model, 2, 512, cache_type=each).logits for each in ("Q8_0", "F16"))
    theirs = quality.measure(*caches, windows)
    print(ours, theirs)
    assert ours.kl_divergence <= 1.5 * theirs.kl_divergence


@pytest.mark.parametrize("name", ["iq1_s", "iq1_m", "q1_0", "q2_0"])
def test_its_lowest_types_decode_to_the_same_bits(name):
    data, kind = ggufs.random_blocks(name, (64, 8192)), TYPES[NUMBERS[name]]
    theirs, library = np.empty((64, 8192), np.float32), llama_cpp.llama_cpp._lib
    if not (dequantize := getattr(library, f"dequantize_row_{name}", None)):
        pytest.skip("this llama.cpp is older than the type")
    dequantize(data.ctypes, theirs.ctypes, ctypes.c_int64(theirs.size))
    assert tiny.same_bits(kind.read(name, data.reshape(64, -1, kind.unit_bytes)).values(), theirs)
