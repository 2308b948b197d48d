import json

import pytest
import tiny

from forerun import LLM


@pytest.mark.parametrize("quantization", [None, "q4_0"])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_config_is_enough(tmp_path, empty_cache, family, quantization):
    real = tiny.make_checkpoint(tmp_path / "real", **tiny.FAMILIES[family])
    (tmp_path / "config.json").write_text(
        json.dumps(json.loads((real / "config.json").read_text()))
    )
    llm = LLM(tmp_path, load_format="dummy", quantization=quantization)
    output = llm.chat([{"role": "user", "content": "héron"}], tiny.greedy(6))[0].outputs[0]
    assert (len(output.token_ids), output.finish_reason) == (6, "length")
    assert not empty_cache.exists()
    same = LLM(real, quantization=quantization)
    assert tiny.runner_of(llm).packed.size == tiny.runner_of(same).packed.size
