"""Times engines in alternating rounds, beside the hardware's limits measured in the same rounds."""

import random
import statistics
import time
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from tqdm import tqdm

from forerun.arithmetic import ceil_div
from forerun.evaluation.contenders import Contender
from forerun.evaluation.limits import Demand, Limits
from forerun.evaluation.startup import start
from forerun.runner.runner import Runner

SHORT_PROMPT = 8
START = "start"
REST_SECONDS = 0.05  # for the last engine's threads to stop spinning


class Spread(NamedTuple):
    """Holds the median and the range of a measurement over its rounds."""

    median: float
    least: float
    most: float

    @classmethod
    def of(cls, values: Sequence[float]) -> "Spread":
        return cls(statistics.median(values), min(values), max(values))


class Work(NamedTuple):
    """Describes one workload of the benchmark."""

    sequences: int
    prompt_tokens: int
    steps: int  # of decoding; with none, the prompt is what is timed

    @property
    def label(self) -> str:
        if not self.steps:
            return f"prefill of {self.prompt_tokens:,} tokens"
        if self.prompt_tokens > SHORT_PROMPT:
            return f"decode at {self.prompt_tokens:,} tokens"
        return "decode" if self.sequences == 1 else f"{self.sequences} sequences at once"


def workloads(prompt_tokens: int, context_tokens: int, steps: int) -> dict[str, Work]:
    return {
        "decode": Work(1, SHORT_PROMPT, steps),
        "prefill": Work(1, prompt_tokens, 0),
        "batch4": Work(4, SHORT_PROMPT, ceil_div(steps, 2)),
        "batch16": Work(16, SHORT_PROMPT, ceil_div(steps, 4)),
        "long": Work(1, context_tokens, ceil_div(steps, 2)),
    }


Figures = dict[str, dict[str, dict[str, Spread]]]  # by work, engine and measure
HARDWARE = "hardware"  # stands for both the work and the engine of the limits


def measure(
    runner: Runner,
    contenders: Mapping[str, Contender],
    works: Mapping[str, Work],
    rounds: int,
    with_start: bool,
) -> Figures:
    """Times each contender on each workload. The others' `ratio` is taken against the first
    contender, round by round.
    """
    for work in works.values():
        if (needed := work.prompt_tokens + work.steps + 2) > runner.max_model_len:
            raise ValueError(f"{work.label} needs a max_model_len of {needed}")
    values: defaultdict[tuple[str, str, str], list[float]] = defaultdict(list)
    names, tokens = list(contenders), random.Random(0)

    def prompts_for(work: Work) -> list[list[int]]:
        ids = range(runner.model.vocabulary)
        return [tokens.choices(ids, k=work.prompt_tokens) for _ in range(work.sequences)]

    def record(work: str, name: str, **measures: float) -> None:
        for key, value in measures.items():
            values[work, name, key].append(value)

    def race(key: str, work: Work, order: list[str], prompts: list[list[int]]) -> None:
        limits, seconds = Limits.measure(runner), {}
        record(HARDWARE, HARDWARE, **limits._asdict())
        for name in order:
            time.sleep(REST_SECONDS)
            seconds[name] = _time(contenders[name], work, prompts)
        demand, count = Demand.of(runner.model, 1, work.prompt_tokens), work.prompt_tokens
        if work.steps:
            count = work.sequences
            demand = Demand.of(runner.model, count, 1, work.prompt_tokens + work.steps // 2)
        for name in names:
            bandwidth, arithmetic = demand.shares(limits, seconds[name])
            record(key, name, tokens_per_second=count / seconds[name])
            if contenders[name].has_our_formats:
                record(key, name, share_of_bandwidth=bandwidth, share_of_arithmetic=arithmetic)
            record(key, name, ratio=seconds[name] / seconds[names[0]])
            if work.steps and (share := getattr(contenders[name], "python_share", None)):
                record(key, name, python_share=share)

    for key, work in works.items():
        prompts = prompts_for(work)
        for name in names:  # This untimed run builds plans, maps pages and reads the prompts.
            _time(contenders[name], work, prompts)
        for number in tqdm(range(rounds), work.label, unit="round", delay=1, leave=False):
            race(key, work, names[:: (-1) ** number], prompts if work.steps else prompts_for(work))
    scripts = {name: script for name in names if (script := contenders[name].start_script)}
    for number in range(rounds if with_start else 0):
        starts = {name: start(scripts[name]) for name in list(scripts)[:: (-1) ** number]}
        for name in scripts:
            (seconds, peak), ours = starts[name], starts[names[0]]
            record(START, name, seconds=seconds, peak_bytes=peak, ratio=seconds / ours[0])

    figures: Figures = {}
    for (key, name, measure_name), each in values.items():
        figures.setdefault(key, {}).setdefault(name, {})[measure_name] = Spread.of(each)
    return figures


def fastest_settings(figures: Figures, settings: Collection[str]) -> dict[str, str]:
    """Returns, for each work, the fastest of the contenders that are one engine's `settings`.

    The ratio decides, since it compares within a round, and so is spared the machine's drift.
    """
    fastest = {}
    for work, engines in figures.items():
        ratios = {name: engines[name]["ratio"].median for name in engines if name in settings}
        if ratios:
            fastest[work] = min(ratios, key=ratios.__getitem__)
    return fastest


def _time(contender: Contender, work: Work, prompts: list[list[int]]) -> float:
    """Returns the seconds of one decoding step, or of the whole prompt."""
    if work.steps:
        return contender.decode(prompts, work.steps) / work.steps
    return contender.prefill(prompts[0])
