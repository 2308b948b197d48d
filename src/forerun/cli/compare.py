"""Check greedy answers against transformers or, on a text, measure what quantization costs."""

import argparse
from itertools import cycle
from typing import Any

from forerun.checkpoints.locate import locate
from forerun.cli import flags
from forerun.engine import Prompt
from forerun.errors import check_float
from forerun.evaluation import quality
from forerun.evaluation.prompts import Sample, built_in, read_prompts, tokenized
from forerun.evaluation.reference import Reference, import_transformers
from forerun.files import read_text
from forerun.llm import LLM, engine_of
from forerun.machine import format_bytes
from forerun.outputs import CompletionOutput
from forerun.quantization.formats import FLOAT_FORMATS
from forerun.sampling.params import SamplingParams
from forerun.text.loading import has_tokenizer
from forerun.text.tokenizer import require_same_tokenizer

# Logits can move this far with no fault: from the 16-bit cache, and from 8-bit activations too.
FLOAT_TOLERANCE, QUANTIZED_TOLERANCE = 0.05, 0.5


def add_flags(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    flags.add_group(parser, "speculation", flags.SPECULATION_FLAGS)
    add = parser.add_argument
    add("--prompts", type=flags.path, metavar="FILE", help="text or JSON Lines; ten are built in")
    add("--num-prompts", type=flags.positive, metavar="N", help="cycles through the prompts")
    add("--max-tokens", type=flags.integers, default=[32], metavar="N,N", help="cycled over them")
    usual = f"{FLOAT_TOLERANCE}, or {QUANTIZED_TOLERANCE} if quantized"
    add("--tolerance", type=float, metavar="MARGIN", help=f"the largest near-tie: {usual}")
    add("--text", type=flags.path, metavar="FILE", help="measure quantization's cost on this text")
    add("--text-tokens", type=flags.positive, default=4096, metavar="N", help="of it (4096)")
    add("--reference", metavar="MODEL", help="the unquantized model, if MODEL is a quantized GGUF")


def run(args: argparse.Namespace) -> int:
    if args.text:
        _report_cost(args)
    return _check_answers(args) if args.prompts or args.num_prompts or not args.text else 0


def _report_cost(args: argparse.Namespace) -> None:
    text = read_text(args.text)
    settings: dict[str, Any] = {"max_num_seqs": 1} | flags.model_arguments(args)
    llm = LLM(settings.pop("model"), **settings)
    flags.refuse_adapter(llm, "compare")
    runner, tokenizer = engine_of(llm).runner, llm.get_tokenizer()
    if runner.model.is_dummy:
        raise ValueError("dummy weights are random, so quantization has no cost to measure")
    if args.reference:
        settings = {k: v for k, v in settings.items() if k not in ("revision", "tokenizer")}
    elif any(name not in FLOAT_FORMATS for name in runner.model.stored.values()):
        raise ValueError(f"{args.model} is quantized already: name its original with --reference")
    settings.update(quantization=None, dtype="auto", kv_cache_dtype="auto")
    original = LLM(args.reference or args.model, **settings)
    require_same_tokenizer(tokenizer, original.get_tokenizer(), f"the reference {args.reference}")
    reference = engine_of(original).runner
    size = min(quality.WINDOW, runner.max_model_len, reference.max_model_len)
    windows = quality.text_windows(tokenizer, text, args.text_tokens, size)
    cost = quality.measure(quality.scorer_of(runner), quality.scorer_of(reference), windows)
    ours, theirs = (
        f"{each.model.format_name} ({format_bytes(each.model.layout.size)})"
        for each in (runner, reference)
    )
    rise = cost.perplexity / cost.reference_perplexity - 1
    print(
        f"{ours} against {theirs}, at {cost.positions} positions of {args.text}\n"
        f"  perplexity           {cost.perplexity:.3f} against {cost.reference_perplexity:.3f} "
        f"({rise:+.2%})\n"
        f"  KL divergence        {cost.kl_divergence:.5f} +- {cost.kl_error:.5f}\n"
        f"  top-token agreement  {cost.top_agreement:.1%}"
    )


def _check_answers(args: argparse.Namespace) -> int:
    samples = read_prompts(args.prompts or built_in("compare"))
    samples = [samples[index % len(samples)] for index in range(args.num_prompts or len(samples))]
    lengths = [SamplingParams(temperature=0, max_tokens=count) for count in args.max_tokens]
    if args.tolerance is not None:
        check_float("--tolerance", args.tolerance, 0)
    transformers = import_transformers()

    llm = flags.load_llm(args)
    flags.refuse_adapter(llm, "compare")
    runner = engine_of(llm).runner
    tolerance = args.tolerance
    if tolerance is None:
        is_rounded = runner.model.is_quantized or runner.config.kv_cache_dtype == "int8"
        tolerance = QUANTIZED_TOLERANCE if is_rounded else FLOAT_TOLERANCE
    prompts = [tokenized(engine_of(llm), sample) for sample in samples]
    params = [each for each, _ in zip(cycle(lengths), samples, strict=False)]
    results = llm.generate([{"prompt_token_ids": prompt.tokens} for prompt in prompts], params)

    reference = Reference(runner)
    source = runner.model.checkpoint.path
    if named := args.tokenizer or args.reference:
        source = locate(named, None, weights=False, access=runner.model.access)
    tokenizer = None
    if source.is_dir() and has_tokenizer(source):
        tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    else:
        print("The prompts' tokens are not checked: --reference names a model to check them with.")
    verdicts = []
    for number, (sample, prompt, result) in enumerate(
        zip(samples, prompts, results, strict=True), 1
    ):
        if tokenizer is not None and _reference_tokens(tokenizer, sample, llm) != prompt.tokens:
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
