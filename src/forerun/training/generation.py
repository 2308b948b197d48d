"""Fills a corpus with the target's continuations, in batches, and keeps its files up to date."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from tqdm import tqdm

from forerun.engine.request import Prompt, Request
from forerun.llm import LLM
from forerun.sampling.params import SamplingParams
from forerun.training.corpus import Corpus, Text
from forerun.training.workspace import Stopwatch


class Job(NamedTuple):
    prompt: Prompt
    params: SamplingParams


class _Running(NamedTuple):
    request: Request
    earlier: Text  # from before an interruption

    @classmethod
    def start(cls, llm: LLM, job: Job, earlier: Text) -> "_Running":
        """Noise goes by position, so a text goes on just as it would have."""
        engine, intake, _ = llm._parts
        assert job.params.max_tokens is not None
        params = replace(job.params, max_tokens=job.params.max_tokens - len(earlier.tokens))
        request = intake.request(Prompt(None, job.prompt.tokens + earlier.tokens), params)
        request.completions[0].hidden_states = []
        engine.submit([request])
        return cls(request, earlier)

    def text(self) -> Text:
        own = self.request.completions[0]
        if own.finish_reason == "error":
            raise ValueError("the model's logits are not finite")
        states = [*self.earlier.states, *(own.hidden_states or ())]
        return Text(self.earlier.tokens + own.token_ids, states)


def generate(llm: LLM, corpus: Corpus, jobs: Mapping[int, Job], seconds: float) -> None:
    """Runs the missing jobs in order. Begins none once `seconds` have gone into the corpus."""
    engine, done = llm._parts.engine, set(corpus.column("jobs").tolist())
    begun = {n: text for n, text in corpus.unfinished().items() if n in jobs and n not in done}
    running = {number: _Running.start(llm, jobs[number], text) for number, text in begun.items()}
    waiting = [
        number for number in reversed(list(jobs)) if number not in done and number not in begun
    ]
    clock = Stopwatch(corpus.seconds)

    def save() -> None:
        finished = [number for number, each in running.items() if each.request.finished]
        corpus.add({number: running[number].text() for number in finished}, clock.seconds)
        for number in finished:
            del running[number]
        corpus.set_unfinished({n: each.text() for n, each in running.items()}, clock.seconds)

    def num_busy() -> int:
        return sum(not each.request.finished for each in running.values())

    made = len(jobs) - len(waiting) - len(begun)
    with tqdm(desc="Generating", total=len(jobs), initial=made, unit="text", delay=1) as progress:
        try:
            while True:
                is_wanted = clock.seconds < seconds or len(waiting) == len(jobs)
                while waiting and is_wanted and num_busy() < engine.scheduler.max_sequences:
                    number = waiting.pop()
                    running[number] = _Running.start(llm, jobs[number], Text([], []))
                if not num_busy():
                    break
                engine.step()
                progress.update(len(jobs) - len(waiting) - num_busy() - progress.n)
                if clock.is_time_to_save():
                    engine.guard.run(save)  # Ctrl-C waits for it.
        finally:
            engine.guard.run(save)
            engine.abort(each.request for each in running.values())
