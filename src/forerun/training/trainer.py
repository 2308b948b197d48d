"""Makes a speculator's checkpoint from prompts: it generates, trains, writes and scores."""

import hashlib
import json
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from forerun.backends.pytorch import checked_device
from forerun.checkpoints.folder import CONFIG_FILE
from forerun.checkpoints.weight_files import SINGLE_FILE
from forerun.engine import Engine, Prompt
from forerun.errors import logger
from forerun.files import replacing
from forerun.graph.weights import Weight
from forerun.layout import PANEL_CHANNELS
from forerun.machine import available_memory, format_bytes
from forerun.models.drafters.eagle3 import build as build_eagle3
from forerun.parallel.identity import weights_digest
from forerun.quantization.formats import panel_bytes, unpack_matrix
from forerun.runner.model import Model
from forerun.runner.runner import Runner
from forerun.sampling.params import SamplingParams
from forerun.speculation.drafters.model import DrafterModel, DrafterSource, target_of
from forerun.speculation.drafters.runner import DrafterRunner
from forerun.speculation.drafters.speculator import SpeculatorModel, SpeculatorRunner
from forerun.training import eagle3, scoring
from forerun.training.corpus import Corpus
from forerun.training.eagle3 import Eagle3Drafter
from forerun.training.fitting import MEMORY_BYTES, Schedule, Trainable, fit
from forerun.training.generation import Job, generate
from forerun.training.module import ROWS_AT_ONCE, LstmSpeculator
from forerun.training.workspace import open_workspace

# These are the shares of the time for all generating, and at most for the held-out prompts.
GENERATING_SHARE, SCORING_SHARE = 0.6, 0.15
# Drawn text teaches more than greedy text, which repeats itself; the labels are the model's anyway.
TEMPERATURE = 0.8
STATE_FILES = f"state-{'[0-9a-f]' * 16}.pt"  # the names that `_state_file` gives
HELD_OUT_SHARE, MOST_HELD_OUT = 0.05, 32


@dataclass(frozen=True)
class Options:
    """Holds the settings of `forerun train-speculator`."""

    minutes: float
    max_tokens: int
    samples: int
    epochs: int
    n_predict: int
    width: int | None
    shortlist: int
    device: Any
    seed: int
    is_eagle3: bool = False


def find_device(name: str) -> Any:
    """Returns the device that `name` means, and raises unless PyTorch can train there."""
    if name == "auto":
        found = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
        name = next((kind for kind, is_there in found.items() if is_there), "cpu")
    return torch.device(checked_device(name))


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def _state_file(folder: Path, corpus: Corpus, options: Options) -> Path:
    """Returns the path of the training state. It is named for all that training depends on, since
    the state means nothing beside other data.
    """
    ignored = "device", "is_eagle3"  # A folder holds only one kind.
    settings = [value for name, value in vars(options).items() if name not in ignored]
    return folder / f"state-{_digest([settings, [file.name for file in corpus.files]])}.pt"


def _require_memory(model: Model, options: Options) -> None:
    hidden, width = model.hidden_size, options.width or model.hidden_size
    rows = min(options.shortlist, model.vocabulary)
    learned = (6 * hidden + 4 * width + rows) * width + rows * hidden
    if options.is_eagle3:
        width = eagle3.state_width(hidden)
        learned = (3 * hidden + 3 * (options.width or width) + 5 * width + rows) * width
    # Each has a gradient and two moments. The two tables are held as the target's and as written.
    needed = 16 * learned + 4 * model.vocabulary * (hidden + 2 * width)
    if needed > (available := available_memory()):
        raise ValueError(
            f"training needs {format_bytes(needed)} of memory, but {format_bytes(available)} is "
            "available. Lower --width or --shortlist."
        )


def train(
    engine: Engine,
    prompts: Sequence[Prompt],
    held_out: Sequence[Prompt],
    output: Path,
    options: Options,
) -> scoring.Acceptance:
    """Trains a speculator, writes it to `output`, and returns its acceptance rates. Without
    `held_out`, a few of the prompts are set aside.
    """
    runner = engine.runner
    model, prompts = runner.model, list({tuple(each.tokens): each for each in prompts}.values())
    random.Random(options.seed).shuffle(prompts)
    held_out = held_out or prompts[: min(MOST_HELD_OUT, math.ceil(HELD_OUT_SHARE * len(prompts)))]
    reserved = {tuple(each.tokens) for each in held_out}
    prompts = [each for each in prompts if tuple(each.tokens) not in reserved]
    if not prompts:
        raise ValueError("no prompt is left to train on, once some are held out")
    model.graph.require_readable(_layers(model, options))
    _require_memory(model, options)
    origin = {
        "model": _digest([weights_digest(model), model.format_name]),
        "seed": options.seed,
        "list_of_prompts": _digest([[p.tokens for p in each] for each in (prompts, held_out)]),
        "max_tokens": options.max_tokens,
        "kind": "eagle3" if options.is_eagle3 else None,
    }
    with open_workspace(output, origin) as folder:
        corpus, test = Corpus(folder, "training"), Corpus(folder, "held-out")
        _generate(engine, test, held_out, 0, 60 * options.minutes * SCORING_SHARE, options)
        if not _state_file(folder, corpus, options).exists():
            seconds = 60 * options.minutes * GENERATING_SHARE - test.seconds
            _generate(engine, corpus, prompts * options.samples, TEMPERATURE, seconds, options)
        state = _state_file(folder, corpus, options)
        others = [each for each in folder.glob(STATE_FILES) if each != state]
        if others and not state.exists():
            logger.warning("the flags or the data are new, so training starts anew")
        speculator = _new_speculator(runner, corpus, options)
        # Generating can overrun its share, since it finishes the texts that it has begun.
        left = max(60 * options.minutes - corpus.seconds - test.seconds, 15 * options.minutes)
        logit_scale = model.graph.logit_scale
        fit(speculator, corpus, logit_scale, Schedule(options.epochs, left, options.seed), state)

        _write(speculator, model, logit_scale, output)
        for each in others:
            each.unlink()
        return _score(runner, output, test, corpus, options)


def _write(speculator: Trainable, target: Model, logit_scale: float, output: Path) -> None:
    name, architecture = target.name, target.family.architecture
    if isinstance(speculator, Eagle3Drafter):
        tensors, config = speculator.tensors(logit_scale), speculator.config(name, architecture)
    else:
        about = {"base_model_name_or_path": name, "base_model_archs": [architecture]}
        tensors, config = speculator.tensors(), speculator.config() | about
    with replacing(output / SINGLE_FILE) as file:
        file.write(safetensors.torch.save(tensors, {"format": "pt"}))
    with replacing(output / CONFIG_FILE) as file:
        file.write(json.dumps(config, indent=2).encode() + b"\n")


def _score(
    runner: Runner, output: Path, test: Corpus, corpus: Corpus, options: Options
) -> scoring.Acceptance:
    """Loads what was written, and scores it as the engine runs it."""
    if options.is_eagle3:
        source = DrafterSource(str(output), None, "q8_0")
        model = DrafterModel.load(build_eagle3, source, runner.model)
        drafter = DrafterRunner(model, runner)
        return scoring.score_chain(drafter, runner, test, corpus, options.n_predict)
    written = SpeculatorModel.load(str(output), None, runner.model, "auto", None)
    scorer = SpeculatorRunner(written, runner.platform, scoring.ROWS_AT_ONCE, runner.num_threads)
    return scoring.score(scorer, test, corpus)


def _generate(
    engine: Engine,
    corpus: Corpus,
    prompts: Sequence[Prompt],
    temperature: float,
    seconds: float,
    options: Options,
) -> None:
    jobs = {}
    for number, prompt in enumerate(prompts):
        params = SamplingParams(
            temperature=temperature,
            seed=options.seed + number,
            max_tokens=options.max_tokens,
            detokenize=False,
        )
        jobs[number] = Job(prompt, params)
    generate(engine, corpus, jobs, seconds, _layers(engine.model, options))


def _layers(model: Model, options: Options) -> tuple[int, ...]:
    return eagle3.layers_of(target_of(model).num_layers) if options.is_eagle3 else ()


def _matrix(runner: Runner, weight: Weight) -> Any:
    """Returns a matrix as the target runs it, in 16 bits."""
    format, (channels, columns) = runner.model.layout.formats[weight], weight.shape
    data = runner.packed[slice(*runner.model.layout.extents[weight])]
    step = ROWS_AT_ONCE // PANEL_CHANNELS * panel_bytes(format, columns)
    starts = range(0, data.size, step)
    pieces = (unpack_matrix(format, data[at : at + step], channels, columns) for at in starts)
    return torch.cat([torch.from_numpy(piece).bfloat16() for piece in pieces])[:channels]


def _new_speculator(runner: Runner, corpus: Corpus, options: Options) -> Trainable:
    model = runner.model
    _, _, table, head = target_of(model)
    matrices = {weight: _matrix(runner, weight) for weight in {table, head}}
    tables = matrices[table], matrices[head]
    counts = np.bincount(corpus.column("tokens"), minlength=model.vocabulary)
    # Among unseen tokens, low ids come first: a tokenizer learns the common ones first.
    ranking = torch.from_numpy(np.argsort(-counts, kind="stable"))
    torch.manual_seed(options.seed)
    torch.set_num_threads(runner.num_threads)
    speculator: Trainable
    if layers := _layers(model, options):
        sizes = options.shortlist, layers, options.width, options.n_predict
        speculator = Eagle3Drafter(tables, ranking, *sizes)
        speculator.start_from(corpus.passages(next(corpus.groups(MEMORY_BYTES))))
    else:
        shortlist = ranking[: options.shortlist].sort().values
        width = options.width or model.hidden_size
        speculator = LstmSpeculator(*tables, shortlist, width, options.n_predict)
    speculator.to(options.device)
    return speculator
