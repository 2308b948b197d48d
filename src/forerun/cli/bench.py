"""Measure speed, beside other engines if you like, or, over prompts, what speculation gains."""

import argparse
import json
from typing import Any

from forerun import native
from forerun.cli import bench_speed, flags
from forerun.config.speculative import SpeculativeConfig
from forerun.evaluation import charts, gains, speed
from forerun.evaluation.prompts import built_in, read_prompts
from forerun.files import check_output, replacing
from forerun.llm import LLM, engine_of
from forerun.sampling.params import SamplingParams

BUILT_IN = "built-in"
RESULTS_MARK = b'{\n  "format_version": 1,\n  "model": '  # Only earlier results are replaced.


def add_flags(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    flags.add_group(parser, "profiling", flags.PROFILE_FLAGS)
    add = parser.add_argument
    add("--max-tokens", type=flags.positive, default=64, metavar="N", help="to decode (64)")
    add("--rounds", type=flags.positive, default=5, metavar="N", help="to take medians of (5)")
    add("--json", type=flags.path, metavar="FILE", help="also write the results here")
    add("--plot", type=flags.path, metavar="FILE", help="draw a comparison, as PNG, SVG or PDF")
    add(
        "--prompts",
        action="append",
        metavar="FILE",
        help=f"measure speculation on a file's prompts, or on `{BUILT_IN}`; may be repeated",
    )
    add("--temperature", type=float, default=0.0, metavar="X", help="for the prompts (0)")
    add("--seed", type=int, default=0, metavar="N", help="for the prompts (0)")
    bench_speed.add_flags(parser)
    flags.add_group(parser, "speculation", flags.SPECULATION_FLAGS)


def run(args: argparse.Namespace) -> int:
    if args.json:
        check_output(args.json, RESULTS_MARK)
    if args.plot:
        charts.check_target(args.plot)
    asks_for_speculation = SpeculativeConfig.of(flags.speculative_config(args))
    report = (_speculation if args.prompts or asks_for_speculation else _plain_speed)(args)
    if args.json:
        check_output(args.json, RESULTS_MARK)
        with replacing(args.json) as file:
            file.write(json.dumps(report, indent=2).encode() + b"\n")
    return 0


def _setting(args: argparse.Namespace, llm: LLM) -> dict[str, Any]:
    runner = engine_of(llm).runner
    return {
        "format_version": 1,
        "model": args.model,
        "weights": runner.model.format_name,
        "backend": runner.platform.label,
        "isa": native.isa_name() if runner.platform.maps_weights else None,
        "threads": runner.num_threads,
        "rounds": args.rounds,
        "max_tokens": args.max_tokens,
    }


def _heading(setting: dict[str, Any]) -> str:
    where = "{isa}, {threads} threads" if setting["isa"] else "{backend}"
    return f"{{model}}, {{weights}}, {where}, {{rounds}} rounds".format_map(setting)


def _plain_speed(args: argparse.Namespace) -> dict[str, Any]:
    is_timed = set(bench_speed.chosen_measures(args)) & set(speed.workloads(1, 1, 1))
    if args.plot and not (is_timed and (args.peer or args.thread_sweep or args.rank_sweep)):
        raise ValueError("--plot needs something to compare: --peer, --thread-sweep or --prompts")
    llm = flags.load_llm(args)
    setting = _setting(args, llm)
    return setting | bench_speed.run(args, llm, _heading(setting))


def _speculation(args: argparse.Namespace) -> dict[str, Any]:
    if args.peer or args.thread_sweep or args.rank_sweep or args.measure:
        raise ValueError("--peer, the sweeps and --measure are for speed without speculation")
    names = args.prompts or [BUILT_IN]
    files = [built_in("drafts") if name == BUILT_IN else flags.path(name) for name in names]
    samples = [sample for file in files for sample in read_prompts(file)]
    params = SamplingParams(
        temperature=args.temperature, seed=args.seed, max_tokens=args.max_tokens
    )
    llm = flags.load_llm(args, "auto")
    results = gains.measure(engine_of(llm), samples, params, args.rounds)
    setting = _setting(args, llm) | {
        "temperature": args.temperature,
        "speculative_config": flags.speculative_config(args, "auto"),
    }
    print(f"{_heading(setting)}; temperature {args.temperature:g}; all answers are the same")
    columns = (
        "prompts  tokens/step  accepted  plain tok/s  speed-up (range)         with the prompt"
    )
    print(f"  {'category':<16}{columns}")
    for name, gain in results.items():
        print(
            f"  {name:<16}{gain.prompts:>7}{gain.tokens_per_step:>13.2f}{gain.acceptance:>10.0%}"
            f"{gain.plain_tokens_per_second:>13.1f}{gain.speed_up:>10.2f} "
            f"({gain.least:.2f} to {gain.most:.2f})"
            f"{gain.request_speed_up:>8.2f} ({gain.request_least:.2f} to {gain.request_most:.2f})"
        )
    if args.plot:
        bars = {name: (gain.speed_up, gain.least, gain.most) for name, gain in results.items()}
        charts.draw_ratios(args.plot, _heading(setting), "speed-up over plain decoding", bars)
    return setting | {"categories": {name: gain._asdict() for name, gain in results.items()}}
