"""Finds a model's image encoder, and the settings that prepare an image for it."""

from pathlib import Path

from forerun.checkpoints.gguf.checkpoint import GgufCheckpoint
from forerun.checkpoints.gguf.header import read_header
from forerun.checkpoints.gguf.pairing import projector_beside
from forerun.checkpoints.gguf.projector import Projector, may_read_images
from forerun.checkpoints.source import Checkpoint
from forerun.errors import ModelError
from forerun.files import read_json_object
from forerun.model_config import ModelConfig

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


def open_vision(model: Checkpoint, mmproj: Path | None) -> tuple[Checkpoint, ModelConfig] | None:
    """Returns the encoder's checkpoint and its preprocessing, or None if the model has none."""
    if isinstance(model, GgufCheckpoint):
        if not mmproj and not may_read_images(model.metadata):
            return None
        own = None if mmproj else model.own_projector()
        file = own or read_header(mmproj or projector_beside(model.path, model.metadata))
        projector = Projector(file, model.metadata, model.config.size("hidden_size"))
        return projector, projector.processor
    if mmproj:
        raise ModelError(f"mmproj is for a GGUF file, and {model.path} is a folder")
    if not model.config.get("vision_config"):
        return None
    paths = [model.path / name for name in PROCESSOR_FILES]
    older, newer = (ModelConfig(read_json_object(p, optional=True), str(p)) for p in paths)
    return model, newer.section("image_processor") if newer.get("image_processor") else older
