"""Write a model as a quantized GGUF file, which llama.cpp loads too."""

import argparse
from pathlib import Path

from forerun import machine
from forerun.checkpoints.gguf.header import MAGIC
from forerun.checkpoints.locate import locate
from forerun.cli import flags
from forerun.cli.terminal import print_err
from forerun.engine import tokenizer_of
from forerun.errors import logger
from forerun.files import check_output
from forerun.quantization.formats import FLOAT_FORMATS, QUANTIZATIONS
from forerun.runner.model import Model

_NAMES = "tokenizer revision download_dir hf_token chat_template num_threads"
FLAGS = {name: flags.MODEL_FLAGS[name] for name in _NAMES.split()}


def add_flags(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser, FLAGS)
    parser.add_argument(
        "-q", "--quantization", required=True, type=str.lower, choices=QUANTIZATIONS
    )
    parser.add_argument("-o", "--output", required=True, type=flags.path, metavar="FILE")
    parser.add_argument("--overwrite", action="store_true", help="replace an existing GGUF file")


def _check_output(output: Path, may_overwrite: bool) -> None:
    """Raises unless the output is new, is empty, or is a GGUF file that may be replaced."""
    check_output(output)
    if not output.exists() or not output.stat().st_size:
        return
    with output.open("rb") as file:
        if file.read(len(MAGIC)) != MAGIC:
            raise ValueError(f"{output} exists and is not a GGUF file, so it is not replaced")
    if not may_overwrite:
        raise ValueError(f"{output} exists. Write to another file, or pass --overwrite.")


def run(args: argparse.Namespace) -> int:
    from forerun.export.gguf_file import write_gguf  # The `gguf` package is slow to import.
    from forerun.export.vocabulary import tokenizer_metadata

    output: Path = args.output
    _check_output(output, args.overwrite)
    model = Model.to_generate(args.model, **flags.given(args, FLAGS))
    source = model.checkpoint.path
    if args.tokenizer:
        source = locate(args.tokenizer, None, weights=False, access=model.access)
    inputs = [source, *(file.path for file in model.checkpoint.files)]
    if output.exists() and any(map(output.samefile, inputs)):
        raise ValueError(f"{output} is the model itself; write to another file")
    if any(name not in FLOAT_FORMATS for name in model.stored.values()):
        logger.warning(
            "%s is quantized already, so the errors add up: its original would do better",
            args.model,
        )
    tokenizer = tokenizer_of(model, args.tokenizer, args.chat_template)
    metadata = tokenizer_metadata(tokenizer, source, model)
    _check_output(output, args.overwrite)  # A download may have taken hours.
    threads = args.num_threads or machine.usable_cores()
    write_gguf(model, args.quantization, metadata, output, threads)
    print_err(f"Wrote {output} ({machine.format_bytes(output.stat().st_size)})")
    return 0
