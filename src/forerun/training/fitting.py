"""Runs the training loop, which distils the target's next-token distributions into a speculator."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional
from tqdm import tqdm

from forerun.engine import EngineLock
from forerun.files import replacing
from forerun.training.corpus import Corpus, Passages
from forerun.training.module import LstmSpeculator, Tensor
from forerun.training.workspace import Stopwatch

MEMORY_BYTES = 512 << 20  # of the corpus at a time
RUN_TOKENS, BATCH_RUNS = 8, 64  # Neighbouring positions share their targets' distributions.
LEARNING_RATE, WARM_UP, WEIGHT_DECAY = 2e-3, 0.05, 0.1
TEMPERATURE = 0.6  # Soft targets teach more than tokens do; sharpened, they still favour the top.


class Schedule(NamedTuple):
    """Limits training by epochs and by seconds. It ends at whichever comes first."""

    epochs: int
    seconds: float
    seed: int


def _batches(corpus: Corpus, seed: int, skipped: int) -> Iterator[tuple[Passages, Any]]:
    """Yields batches for ever, and the same ones each time. A batch is its passages, and the
    position at which each of its runs starts.
    """
    generator, passages, held = np.random.default_rng(seed), None, None
    while True:
        for files in corpus.groups(MEMORY_BYTES, generator.permutation(len(corpus.files)).tolist()):
            if passages is None or sorted(files) != held:
                held, passages = sorted(files), None  # This frees the last before the next is read.
                passages = corpus.passages(held)
            first = generator.integers(min(RUN_TOKENS, len(passages.tokens)))
            starts = generator.permutation(np.arange(first, len(passages.tokens), RUN_TOKENS))
            for batch in np.array_split(starts, max(1, len(starts) // BATCH_RUNS)):
                if (skipped := skipped - 1) < 0:
                    yield passages, batch


def _loss(model: LstmSpeculator, passages: Passages, starts: Any, logit_scale: float) -> Tensor:
    """Returns a batch's cross-entropy against the target's distributions.

    Head i at position p gets token p + i, and is taught the distribution of the one after.
    """
    index = np.minimum(
        starts[:, None] + np.arange(RUN_TOKENS + model.steps), len(passages.tokens) - 1
    )
    device = model.short_head.device
    tokens, remaining, states = (torch.from_numpy(each[index]).to(device) for each in passages)
    states = states.float()
    targets = (states[:, 1:] * (logit_scale / TEMPERATURE) @ model.short_head.T).softmax(-1)
    # Later heads matter less, and cost as much: each gets half the rows of the one before.
    counts = [max(1, len(starts) >> step) for step in range(model.steps)]
    inputs = [tokens[:count, step : step + RUN_TOKENS] for step, count in enumerate(counts)]
    total = 0
    for step, logits in enumerate(model(states[:, :RUN_TOKENS], inputs)):
        wanted = targets[: len(logits), step : step + RUN_TOKENS]
        losses = -(functional.log_softmax(logits, -1) * wanted).sum(-1)
        total = total + (losses * (remaining[: len(logits), :RUN_TOKENS] > step)).sum()
    return total / (RUN_TOKENS * sum(counts))


def fit(
    model: LstmSpeculator, corpus: Corpus, logit_scale: float, schedule: Schedule, path: Path
) -> None:
    """Trains a speculator, going on from the state in `path` and keeping that up to date."""
    matrices = [each for each in model.parameters() if each.ndim > 1]
    vectors = [each for each in model.parameters() if each.ndim == 1]
    groups = [
        {"params": matrices, "weight_decay": WEIGHT_DECAY},
        {"params": vectors, "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(
        groups, betas=(0.9, 0.98), fused=matrices[0].device.type in ("cpu", "cuda")
    )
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
    total_steps = math.ceil(
        schedule.epochs * len(corpus.column("tokens")) / RUN_TOKENS / BATCH_RUNS
    )

    def save() -> None:
        with replacing(path) as file:
            torch.save(
                state | {"model": model.state_dict(), "optimizer": optimizer.state_dict()}, file
            )

    def update() -> None:
        optimizer.step()
        state["steps"], state["seconds"] = state["steps"] + 1, clock.seconds
        state["progress"] = min(
            1, max(state["steps"] / total_steps, clock.seconds / schedule.seconds)
        )

    batches = _batches(corpus, schedule.seed, state["steps"])
    style = "{l_bar}{bar}| {elapsed}<{remaining}{postfix}"
    with tqdm(
        desc="Training", total=1, initial=state["progress"], bar_format=style, delay=1
    ) as bar:
        try:
            while (progress := state["progress"]) < 1:
                ramp = min(1, (progress + 1 / total_steps) / WARM_UP)
                for group in optimizer.param_groups:
                    group["lr"] = LEARNING_RATE * ramp * (1 + math.cos(math.pi * progress)) / 2
                optimizer.zero_grad()
                loss = _loss(model, *next(batches), logit_scale)
                if not loss.isfinite():
                    raise ValueError("the loss is not finite")
                loss.backward()
                lock.run(update)  # Ctrl-C waits, so that what is saved is never half updated.
                bar.set_postfix(loss=f"{loss.item():.2f}", refresh=False)
                bar.update(state["progress"] - bar.n)
                if clock.is_time_to_save():
                    save()
        finally:
            lock.run(save)
