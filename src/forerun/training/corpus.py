"""The target's own continuations of prompts, with the hidden state that gave each token."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from forerun.engine.request import Prompt, Request
from forerun.files import replacing
from forerun.llm import LLM
from forerun.sampling.params import SamplingParams
from forerun.training.workspace import Stopwatch


class Passages(NamedTuple):
    """Continuations, one after another."""

    tokens: NDArray[np.int64]
    remaining: NDArray[np.int64]  # for each token, those that follow it in its continuation
    states: NDArray[np.float16]  # [token, feature]


class Job(NamedTuple):
    prompt: Prompt
    params: SamplingParams


class Corpus:
    """Files of finished jobs. A job's number says what it is, so none is ever run twice."""

    def __init__(self, folder: Path, name: str) -> None:
        self._folder, self._name = folder, name

    @property
    def files(self) -> list[Path]:
        return sorted(self._folder.glob(f"{self._name}-*.npz"))

    def column(self, name: str) -> NDArray[np.int64]:
        """Of all files. For the small ones: tokens, remaining, jobs and seconds."""
        return np.concatenate([np.empty(0, np.int64), *(_read(file, name) for file in self.files)])

    @property
    def seconds(self) -> float:
        """That making it has taken."""
        return float(self.column("seconds").max(initial=0))

    def passages(self, files: Sequence[Path]) -> Passages:
        return Passages._make(
            np.concatenate([_read(f, n) for f in files]) for n in Passages._fields
        )

    def groups(self, most_bytes: int, order: Sequence[int] | None = None) -> Iterator[list[Path]]:
        """The files, as many at a time as fit in so much memory."""
        group: list[Path] = []
        files, size = self.files, 0
        for file in files if order is None else [files[index] for index in order]:
            if group and size + file.stat().st_size > most_bytes:
                yield group
                group, size = [], 0
            group.append(file)
            size += file.stat().st_size
        if group:
            yield group

    def extend(self, llm: LLM, jobs: Mapping[int, Job], seconds: float, label: str) -> None:
        """Runs the missing jobs in order. Begins none once `seconds` have gone into the corpus."""
        engine, intake, _ = llm._parts
        done, clock = set(self.column("jobs").tolist()), Stopwatch(self.seconds)
        waiting = [number for number in reversed(list(jobs)) if number not in done]
        running: dict[int, Request] = {}
        progress = tqdm(
            desc=label, total=len(jobs), initial=len(jobs) - len(waiting), unit="text", delay=1
        )
        try:
            while True:
                busy = sum(not request.finished for request in running.values())
                progress.update(len(jobs) - len(waiting) - busy - progress.n)
                if (
                    busy < engine.scheduler.max_sequences
                    and waiting
                    and (clock.seconds < seconds or not done)
                ):
                    request = intake.request(*jobs[waiting[-1]])
                    request.completions[0].hidden_states = []
                    done.add(waiting[-1])
                    running[waiting.pop()] = request
                    engine.submit([request])
                elif not busy:
                    break
                else:
                    engine.step()
                    if clock.is_time_to_save():
                        self._save(running, clock.seconds)
        finally:
            progress.close()
            engine.guard.run(lambda: self._save(running, clock.seconds))  # safe from Ctrl-C
            engine.abort(running.values())

    def _save(self, running: dict[int, Request], seconds: float) -> None:
        """Takes the finished ones out of `running`."""
        finished = {
            number: each.completions[0] for number, each in running.items() if each.finished
        }
        if any(each.finish_reason == "error" for each in finished.values()):
            raise ValueError("the model's logits are not finite")
        if not finished:
            return
        outputs, largest = finished.values(), np.finfo(np.float16).max
        states = np.array([state for each in outputs for state in each.hidden_states or ()])
        with replacing(self._folder / f"{self._name}-{min(finished):09}.npz") as file:
            np.savez(
                file,
                tokens=np.concatenate([each.token_ids for each in outputs]),
                remaining=np.concatenate(
                    [np.arange(len(each.token_ids))[::-1] for each in outputs]
                ),
                states=states.clip(-largest, largest).astype(np.float16),
                jobs=np.array(list(finished)),
                seconds=np.array([round(seconds)]),
            )
        for number in finished:
            del running[number]


def _read(file: Path, name: str) -> NDArray[np.int64]:
    try:
        with np.load(file) as archive:
            values: NDArray[np.int64] = archive[name]
            return values
    except OSError:
        raise
    except Exception as error:  # NumPy passes on whatever the zip reader raises.
        raise ValueError(f"{file} is damaged ({error}). Delete it, and it is made again.") from None
