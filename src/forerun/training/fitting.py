"""Runs the training loop, which distils the target's next-token distributions into a speculator."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from tqdm import tqdm

from forerun.engine import EngineLock
from forerun.files import replacing
from forerun.training.corpus import Corpus, Passages
from forerun.training.eagle3 import Eagle3Drafter
from forerun.training.module import LstmSpeculator, Tensor
from forerun.training.workspace import Stopwatch

MEMORY_BYTES = 512 << 20  # of the corpus at a time
WARM_UP = 0.05
Trainable = LstmSpeculator | Eagle3Drafter


class Schedule(NamedTuple):
    """Limits training by epochs and by seconds. It ends at whichever comes first."""

    epochs: int
    seconds: float
    seed: int


def _batches(
    model: Trainable, corpus: Corpus, seed: int, skipped: int
) -> Iterator[tuple[Passages, Any]]:
    """Yields batches for ever, each with its passages, and the same ones each time."""
    generator, passages, held = np.random.default_rng(seed), None, None
    while True:
        for files in corpus.groups(MEMORY_BYTES, generator.permutation(len(corpus.files)).tolist()):
            if passages is None or sorted(files) != held:
                held, passages = sorted(files), None  # This frees the last before the next is read.
                passages = corpus.passages(held)
            for batch in model.batches(passages, generator):
                if (skipped := skipped - 1) < 0:
                    yield passages, batch


def _loss(model: Trainable, passages: Passages, batch: Any, logit_scale: float) -> Tensor:
    loss = model.loss(passages, batch, logit_scale)
    if not loss.isfinite():
        raise ValueError("the loss is not finite")
    return loss


def fit(
    model: Trainable, corpus: Corpus, logit_scale: float, schedule: Schedule, path: Path
) -> None:
    """Trains a speculator, going on from the state in `path` and keeping that up to date."""
    groups = model.rates()
    peaks = [each["lr"] for each in groups]
    is_fused = next(model.parameters()).device.type in ("cpu", "cuda")
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.98), fused=is_fused)
    state: dict[str, Any] = {"steps": 0, "seconds": 0.0, "progress": 0.0}
    if path.exists():
        try:
            state = torch.load(path, map_location="cpu", weights_only=True)
            model.load_state_dict(state.pop("model"))
            optimizer.load_state_dict(state.pop("optimizer"))
        except Exception as error:  # PyTorch raises many kinds.
            raise ValueError(
                f"{path} is damaged ({error!s:.200}). Delete it to train anew."
            ) from None
    clock, lock = Stopwatch(state["seconds"]), EngineLock()
    total_steps = math.ceil(schedule.epochs * model.num_batches(corpus.column("remaining")))

    def save() -> None:
        with replacing(path) as file:
            learnt = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save(state | learnt, file)

    def update() -> None:
        optimizer.step()
        state["steps"], state["seconds"] = state["steps"] + 1, clock.seconds
        by_steps, by_time = state["steps"] / total_steps, clock.seconds / schedule.seconds
        state["progress"] = min(1, max(by_steps, by_time))

    batches = _batches(model, corpus, schedule.seed, state["steps"])
    style = "{l_bar}{bar}| {elapsed}<{remaining}{postfix}"
    with tqdm(
        desc="Training", total=1, initial=state["progress"], bar_format=style, delay=1
    ) as bar:
        try:
            while (progress := state["progress"]) < 1:
                ramp = min(1, (progress + 1 / total_steps) / WARM_UP)
                for group, peak in zip(optimizer.param_groups, peaks, strict=True):
                    group["lr"] = peak * ramp * (1 + math.cos(math.pi * progress)) / 2
                optimizer.zero_grad()
                loss = _loss(model, *next(batches), logit_scale)
                loss.backward()
                lock.run(update)  # Ctrl-C waits, so that what is saved is never half updated.
                bar.set_postfix(loss=f"{loss.item():.2f}", refresh=False)
                bar.update(state["progress"] - bar.n)
                if clock.is_time_to_save():
                    save()
        finally:
            lock.run(save)
