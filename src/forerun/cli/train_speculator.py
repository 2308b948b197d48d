"""Train a speculator for a model, on its own answers to your prompts. Run it again to resume."""

import argparse
import shlex
import signal
import sys
from contextlib import suppress
from pathlib import Path

from forerun.cli import flags
from forerun.cli.terminal import print_err, print_out
from forerun.engine import Engine, Prompt
from forerun.errors import PromptTooLongError, check_float, check_int, import_extra
from forerun.evaluation.prompts import Sample, read_prompts, tokenized

# This maps the name of each flag that takes a count to its default and its help.
COUNTS = {
    "max_tokens": (192, "of each continuation"),
    "samples": (8, "the most continuations of a prompt"),
    "epochs": (8, "the most passes over them"),
    "n_predict": (3, "draft tokens"),
    "width": (None, "of an LSTM, or of EAGLE-3's MLP; by default as suits the model"),
    "shortlist": (4096, "the most frequent tokens, on which it is trained"),
}


def add_flags(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    add = parser.add_argument
    add("--prompts", required=True, type=flags.path, metavar="FILE", help="like those to serve")
    add("-o", "--output", required=True, type=flags.path, metavar="DIR")
    add("--held-out", type=flags.path, metavar="FILE", help="prompts to score on; by default a few")
    add("--kind", choices=("lstm", "eagle3"), default="lstm", help="eagle3 drafts better (lstm)")
    add("--minutes", type=float, default=30, metavar="X", help="the time budget (30)")
    for name, (default, description) in COUNTS.items():
        text = f"{description} ({default})" if default else description
        flag = f"--{name.replace('_', '-')}"
        add(flag, type=flags.positive, default=default, metavar="N", help=text)
    add("--seed", type=int, default=0, metavar="N")


def _fitting_prompts(engine: Engine, file: Path | None, samples: list[Sample]) -> list[Prompt]:
    prompts = []
    for sample in samples:
        with suppress(PromptTooLongError):
            prompts.append(tokenized(engine, sample))
    prompts = [each for each in prompts if len(each.tokens) + 2 <= engine.max_model_len]
    if skipped := len(samples) - len(prompts):
        print_err(f"{file}: {skipped} prompts are too long, and are left out")
    return prompts


def run(args: argparse.Namespace) -> int:
    check_float("--minutes", args.minutes, 0, above=True)
    check_int("--max-tokens", args.max_tokens, 2)
    check_int("--shortlist", args.shortlist, 2)
    check_int("--n-predict", args.n_predict, 1, 16)
    check_int("--seed", args.seed, 0, 1 << 62)
    files: list[Path | None] = [args.prompts, args.held_out]
    samples = [read_prompts(file) if file else [] for file in files]
    import_extra("torch", "train")
    from forerun.training import trainer

    counts = {name: getattr(args, name) for name in COUNTS}
    device, is_eagle3 = trainer.find_device(args.device or "auto"), args.kind == "eagle3"
    options = trainer.Options(
        args.minutes, **counts, device=device, seed=args.seed, is_eagle3=is_eagle3
    )
    if is_eagle3:
        args.device = "cpu"  # Only there does the model give its layers' states.
    engine = flags.load_engine(args)
    both = [_fitting_prompts(engine, file, each) for file, each in zip(files, samples, strict=True)]
    # Job schedulers stop a process with SIGTERM, which should save as Ctrl-C does.
    usual = signal.getsignal(signal.SIGTERM)
    if callable(signal.getsignal(signal.SIGINT)):  # A shell's background job ignores it.
        signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        result = trainer.train(engine, both[0], both[1], args.output, options)
    except KeyboardInterrupt:
        print("\nStopped. The same command goes on from here.", end="", file=sys.stderr)
        raise
    finally:
        signal.signal(signal.SIGTERM, usual)
    print(f"Acceptance at {result.positions} positions of held-out prompts:")
    for number, rate in enumerate(result.by_step, 1):
        note = f"a bigram table: {result.bigram:.1%}" if number == 1 else "after those before it"
        print(f"  draft token {number}  {rate:.1%}  ({note})")
    if result.by_step[0] <= result.bigram:
        print("It does no better than the table. Give it more prompts, or more minutes.")
    command = ["forerun", "chat", args.model, "--draft-model", str(args.output)]
    print_out(f"To use it: {shlex.join(command)}")
    print_out(f"{args.output / 'work'} is needed only to train again.")
    return 0
