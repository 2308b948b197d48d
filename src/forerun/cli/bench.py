"""Measure decode and prefill speed or, over prompts, what speculation gains."""

import argparse
import json
from pathlib import Path
from typing import Any

from forerun import native
from forerun.cli import flags
from forerun.evaluation import charts, gains, speed
from forerun.evaluation.prompts import built_in, read_prompts
from forerun.files import check_output, replacing
from forerun.llm import LLM
from forerun.machine import format_bytes
from forerun.sampling.params import SamplingParams

BUILT_IN = "built-in"
# By measure: its label, and how to print it.
ROWS = {
    "decode_tokens_per_second": ("decode, tokens/s", ".1f"),
    "prefill_tokens_per_second": ("prefill, tokens/s", ".1f"),
    "read_gigabytes_per_second": ("read bandwidth, GB/s", ".1f"),
    "decode_share_of_bandwidth": ("decode / read bandwidth", ".0%"),
    "python_share_of_decode": ("Python's share of decode", ".1%"),
}


def add_flags(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    add = parser.add_argument
    add("--prompt-tokens", type=flags.positive, default=256, metavar="N", help="to prefill (256)")
    add("--max-tokens", type=flags.positive, default=64, metavar="N", help="to decode (64)")
    add("--rounds", type=flags.positive, default=5, metavar="N", help="to take medians of (5)")
    add("--json", type=flags.path, metavar="FILE", help="also write the results here")
    add(
        "--plot", type=flags.path, metavar="FILE", help="draw a comparison here, as PNG, SVG or PDF"
    )
    add(
        "--prompts",
        action="append",
        metavar="FILE",
        help=f"measure speculation on a file's prompts, or on `{BUILT_IN}`; may be repeated",
    )
    add("--temperature", type=float, default=0.0, metavar="X", help="for the prompts (0)")
    add("--seed", type=int, default=0, metavar="N", help="for the prompts (0)")
    flags.add_group(parser, "speculation", flags.SPECULATION_FLAGS)


def run(args: argparse.Namespace) -> int:
    for path in filter(None, (args.json, args.plot)):
        check_output(path)
    if args.plot:
        charts.check_target(args.plot)
    asks_for_speculation = flags.given(args, flags.SPECULATION_FLAGS) and args.spec_decode != "none"
    report = (_speculation if args.prompts or asks_for_speculation else _plain_speed)(args)
    if args.json:
        with replacing(args.json) as file:
            file.write(json.dumps(report, indent=2).encode() + b"\n")
    return 0


def _setting(args: argparse.Namespace, llm: LLM) -> dict[str, Any]:
    runner = llm._parts.engine.runner
    return {
        "format_version": 1,
        "model": args.model,
        "weights": runner.model.format_name,
        "isa": native.isa_name(),
        "threads": runner.num_threads,
        "rounds": args.rounds,
        "max_tokens": args.max_tokens,
    }


def _heading(setting: dict[str, Any]) -> str:
    return "{model}, {weights}, {isa}, {threads} threads, {rounds} rounds".format_map(setting)


def _plain_speed(args: argparse.Namespace) -> dict[str, Any]:
    if args.plot:
        raise ValueError("--plot needs something to compare, such as --prompts")
    llm = flags.load_llm(args)
    setting = _setting(args, llm) | {"prompt_tokens": args.prompt_tokens}
    results = speed.measure(llm, args.prompt_tokens, args.max_tokens, args.rounds)
    streamed = format_bytes(speed.streamed_bytes(llm._parts.engine.runner))
    print(f"{_heading(setting)}; {streamed} a step; median and range")
    for name, (label, style) in ROWS.items():
        median, least, most = (format(value, style) for value in results[name])
        print(f"  {label:<26}{median:>8}   ({least} to {most})")
    return setting | {name: spread._asdict() for name, spread in results.items()}


def _speculation(args: argparse.Namespace) -> dict[str, Any]:
    files = [built_in("drafts") if p == BUILT_IN else Path(p) for p in args.prompts or [BUILT_IN]]
    samples = [sample for file in files for sample in read_prompts(file)]
    params = SamplingParams(
        temperature=args.temperature, seed=args.seed, max_tokens=args.max_tokens
    )
    llm = flags.load_llm(args, "auto")
    results = gains.measure(llm, samples, params, args.rounds)
    setting = _setting(args, llm) | {
        "temperature": args.temperature,
        "speculative_config": flags.speculative_config(args, "auto"),
    }
    print(f"{_heading(setting)}; temperature {args.temperature:g}; all answers are the same")
    print(f"  {'category':<16}prompts  tokens/step  accepted  plain tok/s  speed-up (range)")
    for name, gain in results.items():
        print(
            f"  {name:<16}{gain.prompts:>7}{gain.tokens_per_step:>13.2f}{gain.acceptance:>10.0%}"
            f"{gain.plain_tokens_per_second:>13.1f}{gain.speed_up:>10.2f} "
            f"({gain.least:.2f} to {gain.most:.2f})"
        )
    if args.plot:
        bars = {name: (gain.speed_up, gain.least, gain.most) for name, gain in results.items()}
        charts.draw_ratios(args.plot, _heading(setting), "speed-up over plain decoding", bars)
    return setting | {"categories": {name: gain._asdict() for name, gain in results.items()}}
