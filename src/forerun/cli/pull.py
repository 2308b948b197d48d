"""Download a model without running it."""

import argparse

from forerun.checkpoints.adapter import LoneAdapterError
from forerun.checkpoints.download import HubAccess
from forerun.cli import flags
from forerun.cli.terminal import print_out
from forerun.config.engine import EngineConfig
from forerun.runner.model import Model

FLAGS = {name: flags.MODEL_FLAGS[name] for name in ("revision", "download_dir", "hf_token")}


def add_flags(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser, FLAGS)


def run(args: argparse.Namespace) -> int:
    access = HubAccess.of(EngineConfig.of(download_dir=args.download_dir, hf_token=args.hf_token))

    def pull(name: str, revision: str | None) -> None:
        model = Model.load(
            name, revision, "auto", None, access=access, applies_adapter=True, runner="auto"
        )
        print_out(str(model.checkpoint.path))

    try:
        pull(args.model, args.revision)
    except LoneAdapterError as lone:
        print_out(str(lone.folder))
        revision = lone.config.get("revision")
        pull(lone.config.text("base_model_name_or_path"), revision and str(revision))
    return 0
