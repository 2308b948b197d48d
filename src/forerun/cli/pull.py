"""Download a model without running it."""

import argparse

from forerun.cli import flags
from forerun.cli.terminal import print_out
from forerun.config.arguments import EngineArgs, checked
from forerun.engine import model_and_adapter

FLAGS = {name: flags.MODEL_FLAGS[name] for name in ("revision", "download_dir", "hf_token")}


def add_flags(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser, FLAGS)


def run(args: argparse.Namespace) -> int:
    model, adapter = model_and_adapter(checked(EngineArgs(args.model, **flags.given(args, FLAGS))))
    for path in filter(None, [adapter, model.checkpoint.path]):
        print_out(str(path))
    return 0
