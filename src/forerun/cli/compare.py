"""Check greedy answers against transformers, and tell near-ties from faults."""

import argparse
from itertools import cycle
from pathlib import Path
from typing import Any

from forerun.checkpoints.locate import locate
from forerun.cli import flags
from forerun.engine.request import Prompt
from forerun.errors import check_float
from forerun.evaluation.prompts import Sample, built_in, read_prompts, tokenized
from forerun.evaluation.reference import Reference, import_transformers
from forerun.llm import LLM
from forerun.outputs import CompletionOutput
from forerun.sampling.params import SamplingParams

# How far logits can move with no fault: from the 16-bit cache, and from 8-bit activations too.
FLOAT_TOLERANCE, QUANTIZED_TOLERANCE = 0.05, 0.5


def add_flags(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    flags.add_group(parser, "speculation", flags.SPECULATION_FLAGS)
    add = parser.add_argument
    add("--prompts", type=Path, metavar="FILE", help="text lines or JSON Lines; ten are built in")
    add("--num-prompts", type=flags.positive, metavar="N", help="cycles through the prompts")
    add("--max-tokens", type=flags.integers, default=[32], metavar="N,N", help="cycled over them")
    add(
        "--tolerance",
        type=float,
        metavar="MARGIN",
        help=f"the largest near-tie: {FLOAT_TOLERANCE}, or {QUANTIZED_TOLERANCE} if quantized",
    )


def run(args: argparse.Namespace) -> int:
    samples = read_prompts(args.prompts or built_in("compare"))
    samples = [samples[index % len(samples)] for index in range(args.num_prompts or len(samples))]
    lengths = [SamplingParams(temperature=0, max_tokens=count) for count in args.max_tokens]
    if args.tolerance is not None:
        check_float("--tolerance", args.tolerance, 0)
    transformers = import_transformers()

    llm = flags.load_llm(args)
    runner = llm._parts.engine.runner
    tolerance = args.tolerance
    if tolerance is None:
        tolerance = QUANTIZED_TOLERANCE if runner.model.is_quantized else FLOAT_TOLERANCE
    prompts = [tokenized(llm, sample) for sample in samples]
    params = [each for each, _ in zip(cycle(lengths), samples, strict=False)]
    results = llm.generate([{"prompt_token_ids": prompt.tokens} for prompt in prompts], params)

    reference = Reference(runner)
    folder = locate(args.tokenizer, None, weights=False) if args.tokenizer else runner.model.folder
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    verdicts = []
    for number, (sample, prompt, result) in enumerate(
        zip(samples, prompts, results, strict=True), 1
    ):
        if _reference_tokens(tokenizer, sample, llm) != prompt.tokens:
            verdict, detail = "MISMATCH", "the prompt's tokens differ"
        else:
            verdict, detail = _judge(llm, reference, prompt, result.outputs[0], tolerance)
        verdicts.append(verdict)
        print(f"{number:>3}  {verdict:<9}{(prompt.text or '')[-32:]!r:<40} {detail}", flush=True)

    matches, ties, faults = map(verdicts.count, ("match", "near-tie", "MISMATCH"))
    if matches == len(verdicts):
        print(f"All {matches} prompts match transformers.")
    else:
        print(
            f"{matches} match, {ties} part at a near-tie (within {tolerance:g}), {faults} mismatch."
        )
    return 1 if faults else 0


def _reference_tokens(tokenizer: Any, sample: Sample, llm: LLM) -> list[int]:
    if isinstance(sample.prompt, str):
        return list(tokenizer.encode(sample.prompt))
    template = llm.get_tokenizer().chat_template
    encoded = tokenizer.apply_chat_template(
        sample.prompt, chat_template=template, add_generation_prompt=True, return_dict=True
    )
    return list(encoded["input_ids"])


def _judge(
    llm: LLM, reference: Reference, prompt: Prompt, output: CompletionOutput, tolerance: float
) -> tuple[str, str]:
    if output.finish_reason == "error":
        return "MISMATCH", str(output.stop_reason)
    split = reference.first_divergence(prompt.tokens, output.token_ids)
    if split is None:
        return "match", f"{len(output.token_ids)} tokens"
    decode = llm.get_tokenizer().decode
    return (
        "near-tie" if split.margin <= tolerance else "MISMATCH",
        f"token {split.position + 1} is {decode(split.found)!r} ({split.found}), "
        f"not {decode(split.expected)!r} ({split.expected}); logit margin {split.margin:.4f}",
    )
