"""Runs `bench` without prompts: Forerun's speed beside its peers', or at several thread counts."""

import argparse
import random
import tempfile
from pathlib import Path
from typing import Any

from forerun.cli import flags
from forerun.errors import check_choice
from forerun.evaluation import charts, llama_cpp, resuming, speed
from forerun.evaluation.contenders import (
    ATTENTION_SETTINGS,
    Contender,
    Forerun,
    LlamaCppPeer,
    TransformersPeer,
)
from forerun.evaluation.speed import HARDWARE, START, Figures, Spread, Work
from forerun.llm import LLM, engine_of
from forerun.machine import format_bytes

OURS = "forerun"
LLAMA_CPP = "llama.cpp"
PEERS = (LLAMA_CPP, "transformers", "eager")
MEASURES = (*speed.workloads(1, 1, 1), START)


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("speed").add_argument
    add(
        "--peer",
        action="append",
        type=str.lower,
        choices=PEERS,
        help="also run it, llama.cpp in its faster attention setting for each row; "
        "eager is Forerun op by op; may be repeated",
    )
    add(
        "--measure",
        metavar="LIST",
        help=f"some of {','.join(MEASURES)}; by default the first two, or all with a peer. "
        f"{' and '.join(resuming.MEASURES)} run only if they are named",
    )
    add("--prompt-tokens", type=flags.positive, default=256, metavar="N", help="to prefill (256)")
    add("--context-tokens", type=flags.positive, metavar="N", help="of long and turn (4000)")
    add("--thread-sweep", type=flags.integers, metavar="N,N", help="also run with N threads")
    add("--rank-sweep", type=flags.integers, metavar="N,N", help="also run on N ranks")


def chosen_measures(args: argparse.Namespace) -> list[str]:
    if args.measure is None:
        return list(MEASURES if args.peer else MEASURES[:2])
    choices = [*MEASURES, *resuming.MEASURES]
    return [check_choice("--measure", name.strip(), choices) for name in args.measure.split(",")]


def run(args: argparse.Namespace, llm: LLM, heading: str) -> dict[str, Any]:
    runner, measures = engine_of(llm).runner, chosen_measures(args)
    context = args.context_tokens or max(1, min(4000, runner.max_model_len - args.max_tokens - 2))
    works = speed.workloads(args.prompt_tokens, context, args.max_tokens)
    works = {name: work for name, work in works.items() if name in measures}
    with tempfile.TemporaryDirectory() as folder:
        contenders = _contenders(args, llm, Path(folder))
        measured = speed.measure(runner, contenders, works, args.rounds, START in measures)
    settings = speed.fastest_settings(measured, ATTENTION_SETTINGS)
    figures = _in_settings(measured, settings)
    descriptions = {_name_of(name): each.description for name, each in contenders.items()}

    print(f"{heading}; median (range)")
    for name in [*(args.peer or ()), *(f"{count} ranks" for count in args.rank_sweep or ())]:
        print(f"{name}: {descriptions[name]}")
    _print_table(figures, works, settings)
    if args.plot:
        _draw_chart(args.plot, heading, figures, works, list(descriptions)[1:])
    report: dict[str, Any] = {
        "engines": descriptions,
        "works": {name: work._asdict() for name, work in works.items()},
        "figures": {key: _as_json(engines) for key, engines in figures.items()},
    }
    for key, (ratio_of, sentence) in resuming.MEASURES.items():
        if key in measures:
            rng = random.Random(1)
            ratio = Spread.of([ratio_of(llm, context, rng) for _ in range(args.rounds)])
            print("\n" + sentence.format(_ranged(ratio, ".2f")))
            report["figures"][key] = _as_json({OURS: {"ratio": ratio}})
    if settings:
        report["llama_cpp_settings"] = {
            key: {
                "used": setting,
                "figures": _as_json({name: measured[key][name] for name in ATTENTION_SETTINGS}),
            }
            for key, setting in settings.items()
        }
    return report


def _name_of(contender: str) -> str:
    """Returns the engine's name. llama.cpp contends once for each setting, under that name."""
    return LLAMA_CPP if contender in ATTENTION_SETTINGS else contender


def _in_settings(measured: Figures, settings: dict[str, str]) -> Figures:
    """Returns the figures by engine, with llama.cpp's in the setting given for each work."""
    figures: Figures = {}
    for key, contenders in measured.items():
        figures[key] = {_name_of(name): own for name, own in contenders.items()}
        if key in settings:
            figures[key][LLAMA_CPP] = contenders[settings[key]]
    return figures


def _as_json(engines: dict[str, dict[str, Spread]]) -> dict[str, Any]:
    return {
        name: {measure: spread._asdict() for measure, spread in own.items()}
        for name, own in engines.items()
    }


def _contenders(args: argparse.Namespace, llm: LLM, folder: Path) -> dict[str, Contender]:
    runner = engine_of(llm).runner
    if args.peer:
        flags.refuse_adapter(llm, "--peer")
    arguments = flags.model_arguments(args)
    contenders: dict[str, Contender] = {OURS: Forerun(llm, arguments)}
    for count in args.thread_sweep or ():
        changed = arguments | {"num_threads": count}
        contenders[f"{count} threads"] = Forerun(LLM(**changed), changed)
    for count in args.rank_sweep or ():
        threads = max(1, runner.num_threads // max(1, count))
        changed = arguments | {"tensor_parallel_size": count, "num_threads": threads}
        other = LLM(**changed)
        share = engine_of(other).placement.weight_bytes / runner.model.layout.size
        contender = contenders[f"{count} ranks"] = Forerun(other, changed)
        held = f"at most {share:.0%} of the weights"
        contender.description = f"each with {threads} threads and {held}"
    if "eager" in (args.peer or ()):
        changed = arguments | {"enforce_eager": True, "dump_plan": None}
        contenders["eager"] = Forerun(LLM(**changed), changed)
    if LLAMA_CPP in (args.peer or ()):
        llama_cpp.library()
        model = runner.model
        path = model.checkpoint.path
        formats = model.layout.formats
        is_changed = any(model.stored[weight] != each.name for weight, each in formats.items())
        if model.is_dummy or (path.is_file() and is_changed and (args.quantization or args.dtype)):
            raise ValueError("llama.cpp needs real weights, and runs a GGUF file only as it is")
        if path.is_dir():
            path = llama_cpp.exported(llm, folder / "model.gguf")
        contenders |= LlamaCppPeer.in_each_setting(path, runner.num_threads)
    if "transformers" in (args.peer or ()):
        contenders["transformers"] = TransformersPeer(llm)
    return contenders


def _ranged(spread: Spread, style: str, unit: float = 1) -> str:
    return "{} ({} to {})".format(*(format(value / unit, style) for value in spread))


def _nearest_limit(own: dict[str, Spread]) -> str:
    shares = [(own[key].median, key) for key in own if key.startswith("share_of_")]
    if not shares:
        return ""
    share, key = max(shares)
    return f"{share:.0%} of the {key.removeprefix('share_of_')}"


def _print_table(figures: Figures, works: dict[str, Work], settings: dict[str, str]) -> None:
    for key, engines in figures.items():
        if key == HARDWARE:
            limits = engines[HARDWARE]
            print(f"read bandwidth    {_ranged(limits['bytes_per_second'], '.1f', 1e9)} GB/s")
            rate = _ranged(limits["multiply_adds_per_second"], ".0f", 1e9)
            print(f"arithmetic limit  {rate} G multiply-adds/s")
            continue
        print("\nstart to first token, all cached" if key == START else f"\n{works[key].label}")
        for name, own in engines.items():
            if key == START:
                cells = [f"{_ranged(own['seconds'], '.2f')} s"]
                cells.append(f"peak memory {format_bytes(own['peak_bytes'].median)}")
            else:
                pace = own["tokens_per_second"]
                cells = [
                    f"{_ranged(pace, '.1f')} tokens/s, {1e3 / pace.median:.3g} ms each",
                    _nearest_limit(own),
                ]
            if name != OURS:
                cells.append(f"{OURS} is {_ranged(own['ratio'], '.2f')} times as fast")
            elif "python_share" in own:
                cells.append(f"{own['python_share'].median:.1%} in Python")
            if name == LLAMA_CPP:
                cells.append(f" (the peer has {settings[key]})")
            print(f"  {name:<14}{cells[0]:<49} {cells[1]:<24}{''.join(cells[2:])}".rstrip())


def _draw_chart(
    path: Path, heading: str, figures: Figures, works: dict[str, Work], others: list[str]
) -> None:
    has_one_peer = len(others) == 1 and others[0] in PEERS
    bars = {}
    for key, work in works.items():
        for name in others:
            label = work.label if has_one_peer else f"{work.label}, against {name}"
            bars[label] = figures[key][name]["ratio"]
    other = others[0] if has_one_peer else "the other"
    charts.draw_ratios(path, heading, f"Forerun's speed over {other}'s", bars)
