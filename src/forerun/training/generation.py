"""Fills a corpus with the target's continuations, in batches, and keeps its files up to date."""

import uuid
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from forerun.engine import Engine, EngineLock, Prompt, Request
from forerun.runner.layer_states import LayerStates
from forerun.sampling.params import SamplingParams
from forerun.training.corpus import Corpus, Text, halved
from forerun.training.workspace import Stopwatch

HELD_BYTES = 512 << 20  # of the states of unfinished texts, which saving copies twice


class Job(NamedTuple):
    """Holds the prompt and the sampling parameters of one continuation."""

    prompt: Prompt
    params: SamplingParams


class _Recorder:
    """Keeps the inputs of some layers, for every token of the requests that run."""

    def __init__(self, layers: tuple[int, ...]) -> None:
        self.layers = layers
        self.rows: defaultdict[Hashable, dict[int, NDArray[np.float16]]] = defaultdict(dict)

    def wants(self, *_: object) -> bool:
        return True

    def read(self, states: Sequence[LayerStates]) -> None:
        for each in states:
            self.rows[each.request].update(enumerate(halved(each.rows), each.start))

    def add_to(self, text: Text, request: Request, hidden: Sequence[NDArray[Any]]) -> None:
        """Gives a text the states of its new tokens, and first of its prompt, if it lacks that."""
        rows, blank = self.rows[request], np.zeros_like(halved(hidden[0]))
        if not text.tokens:
            text.tokens.extend(request.prompt.tokens)
            before = [np.zeros_like(rows[0]), *map(rows.pop, range(len(text.tokens) - 1))]
            text.states.extend(np.concatenate([each, blank]) for each in before)
        for position, state in enumerate(hidden, len(text.tokens) - 1):
            text.states.append(np.concatenate([rows.pop(position), halved(state)]))


def _request(engine: Engine, job: Job, earlier: Sequence[int], salt: str | None) -> Request:
    """Returns the request for the rest of a text. Noise goes by position, so nothing changes."""
    assert job.params.max_tokens is not None
    params = replace(job.params, max_tokens=job.params.max_tokens - len(earlier))
    prompt = Prompt(None, [*job.prompt.tokens, *earlier], salt)
    return engine.inputs.request(prompt, params, is_streamed=True, wants_hidden_states=True)


def generate(
    engine: Engine,
    corpus: Corpus,
    jobs: Mapping[int, Job],
    seconds: float,
    layers: tuple[int, ...] = (),
) -> None:
    """Runs the missing jobs in order, and begins none once `seconds` have gone into the corpus.

    With `layers`, a text includes its prompt, and each state begins with those layers' inputs. The
    hidden state that ends it is zero in the prompt.
    """
    recorder = _Recorder(layers)
    engine = engine.without_speculation(recorder) if layers else engine
    lengths = [len(job.prompt.tokens) + (job.params.max_tokens or 0) for job in jobs.values()]
    text_bytes = 2 * engine.model.hidden_size * (len(layers) + 1) * np.mean(lengths)
    batch = min(engine.config.max_num_seqs, max(1, HELD_BYTES // text_bytes))
    done = set(corpus.column("jobs").tolist())
    begun = {n: text for n, text in corpus.unfinished().items() if n in jobs and n not in done}
    waiting = [n for n in reversed(list(jobs)) if n not in done and n not in begun]
    running: dict[Request, int] = {}
    unfinished: dict[int, Text] = {}
    unsaved: dict[int, Text] = {}
    clock, lock = Stopwatch(corpus.seconds), EngineLock()  # Ctrl-C waits for the lock.

    def start(number: int, earlier: Text) -> None:
        unfinished[number] = Text(list(earlier.tokens), list(earlier.states))
        answer = earlier.tokens[len(jobs[number].prompt.tokens) if layers else 0 :]
        salt = uuid.uuid4().hex if layers else None  # A prefix hit would give no states.
        running[request := _request(engine, jobs[number], answer, salt)] = number
        engine.add_requests([request])

    def step() -> None:
        for request, result in engine.step():
            output, text = result.outputs[0], unfinished[running[request]]
            if output._error:
                raise output._error
            if layers:
                recorder.add_to(text, request, output._hidden_states)
            else:
                text.states.extend(output._hidden_states)
            text.tokens.extend(output.token_ids)
            if result.finished:
                recorder.rows.pop(request, None)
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
                while waiting and is_wanted and len(running) < batch:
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
