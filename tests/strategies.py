"""Random requests and engine settings for property tests."""

import tiny
from hypothesis import strategies as st

from forerun import SamplingParams

TOKEN = st.integers(2, 332)


@st.composite
def requests(draw):
    """(prompt, params). Few seeds, so that prompts share prefixes; few ids, so that they repeat."""
    prompt = tiny.random_tokens(draw(st.integers(1, 60)), draw(st.integers(0, 2)), vocabulary=12)
    fields = draw(
        st.fixed_dictionaries(
            {
                "temperature": st.sampled_from([0, 0.3, 1]),
                "seed": st.integers(0, 99),
                "max_tokens": st.integers(1, 50),
                "logprobs": st.sampled_from([None, 0, 3]),
            },
            optional={
                "n": st.integers(1, 3),
                "top_k": st.integers(1, 20),
                "top_p": st.floats(0.1, 1),
                "min_p": st.floats(0, 0.5),
                "presence_penalty": st.floats(-2, 2),
                "frequency_penalty": st.floats(-2, 2),
                "repetition_penalty": st.floats(0.5, 2),
                "min_tokens": st.integers(0, 20),
                "stop": st.lists(st.text("the$%&'(", min_size=1, max_size=2), max_size=3),
                "stop_token_ids": st.lists(TOKEN, max_size=20),
                "ignore_eos": st.booleans(),
                "include_stop_str_in_output": st.booleans(),
                "prompt_logprobs": st.integers(0, 2),
                "logit_bias": st.dictionaries(st.integers(1, 11), st.floats(-5, 5), max_size=3),
                "allowed_token_ids": st.just(list(range(1, 12))),
                "bad_words": st.just(["the", "$%"]),
            },
        )
    )
    fields["min_tokens"] = min(fields.get("min_tokens", 0), fields["max_tokens"])
    fields["n"] = fields.get("n", 1) if fields["temperature"] else 1
    return tiny.ids(prompt), SamplingParams(**fields)


def engine_options():
    return st.fixed_dictionaries(
        {
            "max_model_len": st.just(112),
            "max_num_seqs": st.sampled_from([1, 2, 64]),
            "max_num_batched_tokens": st.sampled_from([2, 7, 33, 256]),
            "num_gpu_blocks_override": st.sampled_from([7, 9, 100]),
            "block_size": st.sampled_from([16, 32]),
            "enable_prefix_caching": st.booleans(),
            "num_threads": st.integers(1, 3),
        }
    )
