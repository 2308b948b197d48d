"""Fills a corpus with the target's continuations, in batches, and keeps its files up to date."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from tqdm import tqdm

from forerun.engine import Engine, EngineLock, Prompt, Request
from forerun.sampling.params import SamplingParams
from forerun.training.corpus import Corpus, Text
from forerun.training.workspace import Stopwatch


class Job(NamedTuple):
    """Holds the prompt and the sampling parameters of one continuation."""

    prompt: Prompt
    params: SamplingParams


def _request(engine: Engine, job: Job, earlier: Text) -> Request:
    """Returns the request for the rest of a text. Noise goes by position, so nothing changes."""
    assert job.params.max_tokens is not None
    params = replace(job.params, max_tokens=job.params.max_tokens - len(earlier.tokens))
    prompt = Prompt(None, job.prompt.tokens + earlier.tokens)
    return engine.inputs.request(prompt, params, is_streamed=True, wants_hidden_states=True)


def generate(engine: Engine, corpus: Corpus, jobs: Mapping[int, Job], seconds: float) -> None:
    """Runs the missing jobs in order, and begins none once `seconds` have gone into the corpus."""
    done = set(corpus.column("jobs").tolist())
    begun = {n: text for n, text in corpus.unfinished().items() if n in jobs and n not in done}
    waiting = [n for n in reversed(list(jobs)) if n not in done and n not in begun]
    running: dict[Request, int] = {}
    unfinished: dict[int, Text] = {}
    unsaved: dict[int, Text] = {}
    clock, lock = Stopwatch(corpus.seconds), EngineLock()  # Ctrl-C waits for the lock.

    def start(number: int, earlier: Text) -> None:
        unfinished[number] = Text(list(earlier.tokens), list(earlier.states))
        running[request := _request(engine, jobs[number], earlier)] = number
        engine.add_requests([request])

    def step() -> None:
        for request, result in engine.step():
            output, text = result.outputs[0], unfinished[running[request]]
            if output._error:
                raise output._error
            text.tokens.extend(output.token_ids)
            text.states.extend(output._hidden_states)
            if result.finished:
                number = running.pop(request)
                unsaved[number] = unfinished.pop(number)

    def save() -> None:
        corpus.add(unsaved, clock.seconds)
        unsaved.clear()
        corpus.set_unfinished(unfinished, clock.seconds)

    for number, text in begun.items():
        start(number, text)
    made = len(jobs) - len(waiting) - len(begun)
    with tqdm(desc="Generating", total=len(jobs), initial=made, unit="text", delay=1) as progress:
        try:
            while True:
                is_wanted = clock.seconds < seconds or len(waiting) == len(jobs)
                while waiting and is_wanted and len(running) < engine.config.max_num_seqs:
                    start(waiting.pop(), Text([], []))
                if not running:
                    break
                lock.run(step)
                progress.update(len(jobs) - len(waiting) - len(running) - progress.n)
                if clock.is_time_to_save():
                    lock.run(save)
        finally:
            lock.run(save)
            engine.abort(running)
            engine.flush()
