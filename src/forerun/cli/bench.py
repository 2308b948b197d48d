"""Measure decode and prefill speed, and decoding's share of the memory bandwidth."""

import argparse
import json
from pathlib import Path

from forerun import native
from forerun.cli import flags
from forerun.evaluation import speed
from forerun.machine import format_bytes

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
    add("--json", type=Path, metavar="FILE", help="also write the results here")


def run(args: argparse.Namespace) -> int:
    if args.json and not args.json.absolute().parent.is_dir():
        raise ValueError(f"the folder of {args.json} does not exist")
    llm = flags.load_llm(args)
    runner = llm._parts.engine.runner
    setting = {
        "format_version": 1,
        "model": args.model,
        "weights": runner.model.format_name,
        "isa": native.isa_name(),
        "threads": runner.num_threads,
        "rounds": args.rounds,
        "prompt_tokens": args.prompt_tokens,
        "max_tokens": args.max_tokens,
    }
    results = speed.measure(llm, args.prompt_tokens, args.max_tokens, args.rounds)
    streamed = format_bytes(speed.streamed_bytes(runner))
    print(
        f"{args.model}, {setting['weights']} ({streamed} a step), {setting['isa']}, "
        f"{runner.num_threads} threads; median and range of {args.rounds} rounds"
    )
    for name, (label, style) in ROWS.items():
        median, least, most = (format(value, style) for value in results[name])
        print(f"  {label:<26}{median:>8}   ({least} to {most})")
    if args.json:
        report = setting | {name: spread._asdict() for name, spread in results.items()}
        args.json.write_text(json.dumps(report, indent=2) + "\n")
    return 0
