import random
import struct

import gguf
import ggufs
import numpy as np
import pytest
import tiny
from gguf import GGMLQuantizationType as Type
from tiny import logits_of, runner_of, same_bits

from forerun import LLM, SamplingParams
from forerun.checkpoints.gguf.header import read_header
from forerun.errors import ModelError

TOKENS = tiny.random_tokens(40)


@pytest.fixture(scope="module")
def file(llama, tmp_path_factory):
    return ggufs.convert(llama, tmp_path_factory.mktemp("gguf") / "model.gguf")


@pytest.fixture
def edited(llama, tmp_path):
    return lambda edit, **options: ggufs.convert(llama, tmp_path / "m.gguf", edit=edit, **options)


def test_the_header_reads_as_in_the_gguf_package(edited):
    def add_every_type(writer):
        for kind in ("uint8", "int8", "uint16", "int16", "int32", "uint64", "int64", "float64"):
            getattr(writer, f"add_{kind}")(f"test.{kind}", 100 if "u" in kind else -100)
        writer.add_array("test.flags", [True, False])
        writer.add_custom_alignment(128)

    path = edited(add_every_type)
    ours, theirs = read_header(path), gguf.GGUFReader(path)
    fields = {
        k: field.contents() for k, field in theirs.fields.items() if not k.startswith("GGUF.")
    }
    assert ours.metadata.values == fields
    assert {name: (t.shape, t.offset, t.size) for name, t in ours.tensors.items()} == {
        t.name: (t.data.shape, t.data_offset, t.n_bytes) for t in theirs.tensors
    }


def test_a_file_is_known_by_its_bytes_and_brings_its_tokenizer(file, llm, tmp_path):
    (tmp_path / "sha256-0123").write_bytes(file.read_bytes())
    messages = [{"role": "user", "content": "the otter, 3 weirs & a café"}]
    found, expected = (
        m.chat(messages, tiny.greedy(9)) for m in (LLM(tmp_path / "sha256-0123"), llm)
    )
    assert found[0].prompt_token_ids == expected[0].prompt_token_ids
    assert tiny.answers(found) == tiny.answers(expected)


def test_a_file_mixes_types_and_others_become_q8_0(tmp_path, caplog):
    names = ["q4_k", "q6_k", "q5_0", "q8_0", "q4_1", "q5_k", "tq2_0", "iq2_xs", "q2_k", "q4_0"]
    folder, types = tiny.make_checkpoint(tmp_path, **tiny.ROUND_SIZES), iter(names * 2)
    stored = {}

    def encode(tensor, matrix):
        name = next(types)
        stored[tensor] = ggufs.random_blocks(name, matrix.shape), Type[name.upper()]
        return stored[tensor]

    mixed = ggufs.convert(folder, tmp_path / "mixed.gguf", encode)
    floats = ggufs.convert(
        folder, tmp_path / "f.gguf", lambda n, _: (gguf.dequantize(*stored[n]), None)
    )
    llm = LLM(mixed, dtype="float16")
    assert "no kernel for TQ2_0, so 1 tensors run as q8_0 and take" in caplog.text
    used = {format.name for format in runner_of(llm).model.layout.formats.values()}
    assert used == set(names) - {"tq2_0"}
    error = logits_of(llm, TOKENS) - logits_of(LLM(floats), TOKENS)
    assert np.sqrt(np.mean(error**2)) < 0.05


@pytest.mark.parametrize("kind", [Type.F16, Type.BF16])
def test_sixteen_bit_files_stay_so(llama, tmp_path, kind):
    path = ggufs.convert(llama, tmp_path / "m.gguf", lambda _, m: (gguf.quantize(m, kind), kind))
    same = LLM(llama, dtype={Type.F16: "float16", Type.BF16: "bfloat16"}[kind])
    assert same_bits(logits_of(LLM(path), TOKENS), logits_of(same, TOKENS))


def test_a_split_set(file, edited, tmp_path):
    edited(None, split_max_tensors=8)
    parts = sorted(tmp_path.glob("*.gguf"))
    for model in (parts[0], parts[2], f"{tmp_path}:m"):
        assert same_bits(logits_of(LLM(model), TOKENS), logits_of(LLM(file), TOKENS))
    parts[1].write_bytes(parts[2].read_bytes())
    with pytest.raises(ModelError, match=f"{parts[1].name} is not part 2 of 3"):
        LLM(parts[0])
    parts[1].unlink()
    with pytest.raises(ModelError, match=f"{parts[1].name} is missing"):
        LLM(parts[0])


@pytest.mark.parametrize("role", ["eos", "eot", "eom"])
def test_chat_stops_at_each_ending_token(llm, edited, role):
    messages = [{"role": "user", "content": "otter"}]
    tokens = llm.chat(messages, tiny.greedy(5))[0].outputs[0].token_ids
    path = edited(lambda writer: writer.add_uint32(f"tokenizer.ggml.{role}_token_id", tokens[3]))
    prompt = llm.get_tokenizer().apply_chat_template(messages, add_generation_prompt=True)
    output = LLM(path).generate(tiny.ids(prompt), SamplingParams(temperature=0))[0].outputs[0]
    assert (output.token_ids, output.finish_reason) == (
        tokens[: tokens.index(tokens[3]) + 1],
        "stop",
    )


def test_sampling_defaults(edited):
    path = edited(lambda w: (w.add_sampling_temp(0.7), w.add_sampling_top_k(20)))
    params = LLM(path).get_default_sampling_params()
    assert (params.temperature, params.top_k) == (0.7, 20)


def tensor(name, shape):
    def edit(writer):
        writer.tensors[0].pop(name, None)
        if shape:
            writer.add_tensor(name, np.ones(shape, np.float32))

    return edit


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda w: w.add_string("general.architecture", "mamba"), "architecture='mamba' is not"),
        (lambda w: w.add_type("adapter"), "general.type='adapter' is not"),
        (lambda w: w.add_expert_count(8), "llama.expert_used_count is missing"),
        (
            lambda w: w.add_head_count([6, 3]),
            "llama.attention.head_count differs from layer to layer",
        ),
        (lambda w: w.add_block_count(3), r"tensor blk\.2\..* is missing"),
        (lambda w: w.add_block_count(1), r"tensor blk\.1\..* is not supported"),
        (lambda w: w.add_block_count(4_000_000), "must be an integer from 1 to"),
        (lambda w: w.add_string("llama.rope.scaling.type", "ntk"), "type='ntk' is not"),
        (lambda w: w.add_tokenizer_pre("martian"), "pre='martian' is not.*as tokenizer"),
        (lambda w: w.add_tokenizer_model("t5"), "model='t5' is not"),
        (lambda w: w.add_token_types([1]), "token_type has 1 entries for 333 tokens"),
        (lambda w: w.add_token_merges(["zz qq"]), "tokenizer in .* is damaged"),
        (
            tensor("blk.1.ffn_up.weight", (107, 71)),
            r"blk.1.ffn_up.weight has the shape \[107, 71\]",
        ),
        (tensor("output_norm.weight", None), "output_norm.weight is missing"),
        (tensor("rope_freqs.weight", (3,)), "must be a list of 10 numbers"),
    ],
)
def test_an_inconsistent_file(edited, edit, message):
    with pytest.raises(ValueError, match=message) as raised:
        LLM(edited(edit))
    assert "m.gguf" in str(raised.value)


def put(place, skip, code, value):
    """Overwrites a number `skip` bytes after the text `place`."""

    def damage(data):
        struct.pack_into(f"<{code}", data, data.index(place) + len(place) + skip, value)
        return data

    return damage


NAME = b"blk.0.ffn_up.weight"  # Then: 2, its two sizes, its type, and its offset.


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "not a GGUF file"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (lambda data: data[:10], "the header runs past the end"),
        (lambda data: data[:2000], "key tokenizer.ggml.tokens runs past the end"),
        (lambda data: data[:-100], "tensor output.weight ends at byte"),
        (put(b"GGUF", 0, "I", 1), "version 1"),
        (put(b"GGUF", 0, "I", 3 << 24), "big-endian"),
        (put(b"GGUF", 4, "Q", 1 << 60), "count of"),
        (put(b"ggml.tokens", 8, "Q", 1 << 40), "tokens has a count of"),
        (put(b"ggml.tokens", 16, "Q", (1 << 64) - 1), "tokens runs past the end"),
        (put(b"ggml.tokens", 4, "I", 9), "unknown type 9"),
        (put(NAME, 0, "I", 5), "ffn_up.weight has a count of 5"),
        (put(NAME, 4, "Q", 1 << 62), "ffn_up.weight ends at byte"),
        (put(NAME, 20, "I", 2), "ffn_up.weight has rows of 72, which are not whole"),
        (put(NAME, 20, "I", 999), "ffn_up.weight has the unsupported type 999"),
        (put(NAME, 20, "I", 26), "ffn_up.weight has the unsupported type I32"),
        (put(NAME, 24, "Q", 64), "ffn_up.weight is not aligned, or overlaps"),
        (lambda data: data.replace(b"blk.1.ffn_up", b"blk.0.ffn_up"), "is there twice"),
    ],
)
def test_a_damaged_file(file, tmp_path, damage, message):
    (tmp_path / "m.gguf").write_bytes(damage(bytearray(file.read_bytes())))
    with pytest.raises(ValueError, match=message) as raised:
        LLM(tmp_path / "m.gguf")
    assert "m.gguf" in str(raised.value)


def test_random_damage_to_the_header_runs_or_is_refused(file, tmp_path):
    data, rng, refused = file.read_bytes(), random.Random(0), 0
    size = min(tensor.offset for tensor in read_header(file).tensors.values())
    for round_number in range(300):
        damaged = bytearray(data)
        damaged[rng.choice([rng.randrange(700), rng.randrange(size)])] = rng.randrange(256)
        (path := tmp_path / f"{round_number}.gguf").write_bytes(damaged)
        try:
            LLM(path, max_model_len=16).generate(tiny.ids([5]), tiny.greedy(2))
        except ValueError:
            refused += 1
        path.unlink()
    assert 100 < refused < 300


def test_sizes_that_are_given_layer_by_layer(llama, tmp_path):
    def edit(writer):
        writer.add_head_count([6, 6])
        writer.add_head_count_kv([2, 2])
        writer.add_feed_forward_length([107, 107])

    files = ggufs.convert(llama, tmp_path / "a", edit=edit), ggufs.convert(llama, tmp_path / "b")
    assert tiny.same_bits(*(tiny.logits_of(LLM(file), [5, 6, 7]) for file in files))
