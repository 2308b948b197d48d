"""Whatever a file holds, our readers give a result or name a fault. FORERUN_FUZZ=N tries longer."""

import json
import random
import shutil
from contextlib import suppress

import pytest
import safetensors.torch
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from forerun import LLM
from forerun.batch.entries import Entry, JobSettings, request_of
from forerun.llm import engine_of
from forerun.prompt_files import read_rows
from forerun.runner.model import Model

FRAGMENTS = [
    '"',
    ",",
    ";",
    "\n",
    "\r",
    "\t",
    "{",
    "}",
    "[",
    "]",
    ":",
    " ",
    "1",
    ".",
    "-",
    "\\",
    "é",
]
FRAGMENTS += [
    "prompt",
    '"prompt"',
    "stop",
    "seed",
    "messages",
    "sep=",
    "\ufeff",
    "nan",
    "null",
    "\0",
]
VALUES = st.recursive(
    st.sampled_from([None, True, 0, 1, -1, 3, 2.5, 1e300, 1 << 70, float("nan"), "", "a", "user"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(["role", "content", "type", "factor", "rope_type", "regex", "1"]),
            inner,
            max_size=3,
        )
    ),
    max_leaves=6,
)
fuzzed = settings(max_examples=tiny.FUZZ_EXAMPLES)


def request_each_row(llm, path):
    with suppress(ValueError):
        for number, row in enumerate(read_rows(path)):
            entry = Entry(number, row)
            assert isinstance(entry.id, int | str | None)
            with suppress(ValueError):
                assert request_of(
                    engine_of(llm), entry, JobSettings({}, 0, False, None, None)
                ).prompt.tokens


@fuzzed
@given(
    st.sampled_from(["", "prompt,seed,stop,messages\n", '{"prompt": ']),
    st.lists(st.sampled_from(FRAGMENTS), max_size=25),
    st.sampled_from(["csv", "tsv", "jsonl", "txt"]),
    st.sampled_from(["utf-8", "utf-16", "latin-1"]),
    st.integers(0, 1),
)
def test_files_of_rows(llm, tmp_path_factory, start, fragments, suffix, encoding, cut):
    path = tmp_path_factory.getbasetemp() / f"rows.{suffix}"
    data = (start + "".join(fragments)).encode(encoding, "replace")
    path.write_bytes(data[: len(data) - cut])
    request_each_row(llm, path)


@fuzzed
@given(st.data())
def test_fields_of_a_row(llm, tmp_path_factory, data):
    from forerun.batch.entries import OTHER_KEYS, SAMPLING_KEYS

    keys = st.sampled_from(sorted(SAMPLING_KEYS | OTHER_KEYS))
    path = tmp_path_factory.getbasetemp() / "row.jsonl"
    path.write_text(
        json.dumps({"prompt": "a"} | data.draw(st.dictionaries(keys, VALUES, max_size=2)))
    )
    request_each_row(llm, path)


@pytest.mark.parametrize("name", ["config", "generation_config", "tokenizer_config"])
def test_values_in_a_models_configs(family, tmp_path, name):
    path = shutil.copytree(family, tmp_path / "model") / f"{name}.json"
    sound = json.loads(path.read_text())
    keys = [
        *sound,
        "rope_scaling",
        "text_config",
        "added_tokens_decoder",
        "temperature",
        "pad_token",
    ]

    @settings(max_examples=tiny.FUZZ_EXAMPLES // 10)
    @given(st.sampled_from(keys), VALUES)
    def check(key, value):
        path.write_text(json.dumps(sound | {key: value}))
        with suppress(ValueError):
            llm = LLM(path.parent, num_gpu_blocks_override=1)
            assert llm.chat([{"role": "user", "content": ""}], tiny.greedy(1))[0].finished

    check()


@pytest.mark.parametrize("name", ["pytorch_model.bin", "model.safetensors"])
def test_damage_to_a_file_of_tensors(llama, tmp_path, name):
    folder = shutil.copytree(llama, tmp_path / "model")
    if name.endswith("bin"):
        torch.save(safetensors.torch.load_file(llama / "model.safetensors"), folder / name)
        (folder / "model.safetensors").unlink()
    sound, rng, refused = (folder / name).read_bytes(), random.Random(0), 0
    for _ in range(tiny.FUZZ_EXAMPLES):
        damaged = bytearray(sound)
        damaged[rng.randrange(-2000, 3000)] = rng.choice([0, 1, 48, 57, 255, rng.randrange(256)])
        (folder / name).write_bytes(damaged)
        try:
            model = Model.to_generate(folder)
            for weight in model.graph.weights:
                with model.checkpoint.reading(weight) as read:
                    assert read(0, weight.shape[0]).shape == weight.shape
        except ValueError:
            refused += 1
    assert 0 < refused < tiny.FUZZ_EXAMPLES
