"""Streams rows to the workers, and their results to the output."""

from collections.abc import Callable, Collection, Iterator
from contextlib import closing
from pathlib import Path

from tqdm import tqdm

from forerun import __version__
from forerun.batch.entries import Entry, JobSettings, Record
from forerun.batch.fingerprints import Fingerprints, describe_job
from forerun.batch.results import Results
from forerun.batch.source import Source
from forerun.batch.workers import RemoteWorker, Worker, work_for_first_rank
from forerun.engine import Engine
from forerun.files import check_output
from forerun.parallel.world import World, patiently
from forerun.prompt_files import PROMPT_COLUMNS

# Rows may run this many batches past a slow one. It bounds the memory, and what a kill costs.
LEAD = 8


def _open_source(path: Path, output: Path, columns: Collection[str]) -> Source:
    """Reads the input through, so that what would end the job shows before any long work."""
    check_output(output)
    source = Source(path, columns)
    if output.exists() and output.samefile(path):
        raise ValueError(f"{output} is the input too")
    return source


def run_job(
    load: Callable[[], Engine],
    path: Path,
    output: Path,
    settings: JobSettings,
    world: World | None,
    columns: Collection[str] = PROMPT_COLUMNS,
) -> Results | None:
    """Runs a batch job. With a `world`, all its ranks call this, and only the first reads, writes
    and returns the results.
    """
    if world is None:
        own_source, engine = _open_source(path, output, columns), load()
        fingerprints = Fingerprints(engine, settings, describe_job(engine, settings))
        return _lead(engine, own_source, Results(output, fingerprints), settings, [])
    source = world.together(lambda: None if world.rank else _open_source(path, output, columns))
    engine = world.together(load)
    description = world.together(lambda: describe_job(engine, settings))
    context = {"context, as its memory limits it": engine.max_model_len}
    world.require_same({"version of Forerun": __version__} | description | context)
    if source is None:
        try:
            work_for_first_rank(world, Worker(engine, settings))
        except BaseException:
            world.abort()
        return None
    others = [RemoteWorker(world, rank) for rank in range(1, world.size)]
    try:
        results = Results(output, Fingerprints(engine, settings, description))
        return _lead(engine, source, results, settings, others)
    finally:
        for each in others:
            each.dismiss()


def _lead(
    engine: Engine,
    source: Source,
    results: Results,
    settings: JobSettings,
    others: list[RemoteWorker],
) -> Results:
    """Answers the rows that the output lacks, and then any that were appended meanwhile."""
    own, batch = Worker(engine, settings), engine.config.max_num_seqs
    with closing(results), closing(own):
        results.resume(source.entries())
        label = "Encoding" if engine.model.pooling else "Generating"
        with tqdm(desc=label, initial=results.count, unit="row", delay=1) as progress:
            while results.count < len(source):
                progress.total = len(source)
                for finished in _answers(
                    source.entries(results.count), results, own, others, batch
                ):
                    results.add(*finished)
                    progress.update()
                source.read_again()
        results.check()
    return results


def _answers(
    entries: Iterator[Entry], results: Results, own: Worker, others: list[RemoteWorker], batch: int
) -> Iterator[tuple[Entry, Record]]:
    """Keeps every worker busy, and yields the records as they finish."""
    workers: list[Worker | RemoteWorker] = [own, *others]
    given, entry = results.count, next(entries, None)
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
            yield from worker.advance()
