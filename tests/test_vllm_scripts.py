"""What vLLM's own example scripts use: flags for the engine's arguments, and the tokenizer."""

import pytest
import tiny
import transformers

from forerun import LLM, EngineArgs
from forerun.utils.argparse_utils import FlexibleArgumentParser


def test_a_script_gets_a_flag_for_each_argument(llama):
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    parser.set_defaults(model=str(llama), enforce_eager=True)
    parser.add_argument("--own", type=int)
    words = "--max_model_len 1K --trust-remote-code --hf-overrides.rms_norm_eps 0.5 --own 3"
    args = parser.parse_args(words.split())
    expected = EngineArgs(
        str(llama), enforce_eager=True, max_model_len=1024, hf_overrides={"rms_norm_eps": 0.5}
    )
    assert EngineArgs.from_cli_args(args) == expected
    arguments = vars(args)
    assert arguments.pop("own") == 3
    assert LLM(**arguments).generate("otter", tiny.greedy(1))[0].finished


@pytest.mark.parametrize(
    "options",
    [{"truncation": True, "max_length": 5}, {"max_length": 1}, {"truncation": False}],
)
def test_the_tokenizer_truncates_as_transformers_does(llama, llm, options):
    expected = transformers.AutoTokenizer.from_pretrained(llama)(tiny.CORPUS, **options)
    assert llm.get_tokenizer()(tiny.CORPUS, **options).input_ids == expected.input_ids
