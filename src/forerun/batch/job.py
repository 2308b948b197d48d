"""Streams rows to the workers, and their results to the output."""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path

from tqdm import tqdm

from forerun.batch.entries import Entry, Settings
from forerun.batch.results import Results
from forerun.batch.workers import RemoteWorker, Worker, work_for_first_rank
from forerun.files import check_output
from forerun.llm import LLM
from forerun.parallel.identity import describe
from forerun.parallel.world import World, patiently
from forerun.rows import read_rows

# How far past a slow row others may run, in batches. It bounds the memory, and what a kill costs.
LEAD = 8


def count_rows(source: Path, output: Path) -> int:
    """Raises, before any long work, what would end the job."""
    check_output(output)
    total = sum(1 for _ in read_rows(source))
    if not total:
        raise ValueError(f"{source} has no rows")
    if output.exists() and output.samefile(source):
        raise ValueError(f"{output} is the input too")
    return total


def _description(llm: LLM, settings: Settings) -> dict[str, object]:
    engine, intake, tokenizer = llm._parts
    vocabulary = json.dumps(sorted(tokenizer.get_vocab().items()))
    return describe(engine.runner.model, engine.runner.config) | {
        "flags": json.dumps(settings, sort_keys=True),
        "chat template": tokenizer.chat_template,
        "tokenizer": hashlib.sha256(vocabulary.encode()).hexdigest(),
        "generation config": [intake.model_defaults, sorted(intake.eos_tokens)],
    }


def run_job(
    load: Callable[[], LLM], source: Path, output: Path, settings: Settings, world: World | None
) -> Results | None:
    """With a `world`, all its ranks call this, and only the first reads, writes and returns."""
    if world is None:
        total, llm = count_rows(source, output), load()
        return _lead(llm, source, output, total, settings, _description(llm, settings), [])
    total = world.together(lambda: 0 if world.rank else count_rows(source, output))
    llm = world.together(load)
    context = {"context, as its memory limits it": llm._parts.intake.max_model_len}
    description = _description(llm, settings)
    world.require_same(description | context)
    if world.rank:
        try:
            work_for_first_rank(world, Worker(llm, settings))
        except BaseException:
            world.abort()
        return None
    others = [RemoteWorker(world, rank) for rank in range(1, world.size)]
    try:
        return _lead(llm, source, output, total, settings, description, others)
    finally:
        for each in others:
            each.dismiss()


def _lead(
    llm: LLM,
    source: Path,
    output: Path,
    total: int,
    settings: Settings,
    description: dict[str, object],
    others: list[RemoteWorker],
) -> Results:
    about = dict(description)
    del about["version of Forerun"], about["model's config"]  # An upgrade may change either.
    job = hashlib.sha256(json.dumps(about).encode()).hexdigest()
    entries: Iterator[Entry] = (Entry(*each) for each in enumerate(read_rows(source)))
    own, batch = Worker(llm, settings), llm._parts.engine.scheduler.max_sequences
    workers: list[Worker | RemoteWorker] = [own, *others]
    with closing(Results(output, job)) as results:
        results.resume(entries)
        given, entry = results.count, next(entries, None)
        with tqdm(desc="Generating", total=total, initial=given, unit="row", delay=1) as progress:
            while entry or results.count < given:
                while entry and given - results.count < LEAD * batch * len(workers):
                    idlest = min(workers, key=lambda worker: worker.load)
                    if idlest.load > batch:
                        break
                    idlest.give(entry)
                    given, entry = given + 1, next(entries, None)
                if not own.load:
                    patiently(lambda: any(each.has_news() for each in others))
                for worker in workers:
                    for finished in worker.advance():
                        results.add(*finished)
                        progress.update()
    return results
