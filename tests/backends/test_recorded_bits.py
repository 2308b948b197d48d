"""The logits and seeded samples keep the bits that recorded_bits.json has, on every CPU and GPU.

A new case is recorded with FORERUN_RECORD=1. A digest that is there must never change.
"""

import json
import os

import pytest
import tiny
from bits import RECORD, digests
from hashed import CASES, make

from forerun import LLM


def load(folder, family, format, ranks, **options):
    return LLM(**make(folder, family, format, ranks), **options)


@pytest.mark.parametrize("name", CASES)
def test_the_bits_are_the_recorded_ones(name, tmp_path):
    found, recorded = digests(load(tmp_path, *CASES[name])), json.loads(RECORD.read_text())
    if os.environ.get("FORERUN_RECORD") and name not in recorded:
        recorded[name] = found
        RECORD.write_text(json.dumps(recorded, indent=1) + "\n")
    assert found == recorded[name]


@pytest.mark.parametrize("name", [n for n, (_, _, ranks) in CASES.items() if ranks == 1])
@pytest.mark.sweep("llama3", "q4_0")
def test_the_same_bits_on_the_gpu(name, tmp_path):
    assert (
        digests(load(tmp_path, *CASES[name], **tiny.ON_GPU)) == json.loads(RECORD.read_text())[name]
    )
