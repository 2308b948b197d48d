"""Finds the files that hold a folder's tensors, and lists the tensors of one."""

from pathlib import Path

from forerun.checkpoints.adapter import refuse_lone_adapter
from forerun.checkpoints.model_file import ModelFile
from forerun.checkpoints.saved_tensors import SavedTensor, safetensors_in
from forerun.errors import ModelError
from forerun.files import read_json_object, refuse_lfs_pointer

SINGLE_FILE, PICKLED_FILE = "model.safetensors", "pytorch_model.bin"
INDEX_FILES = (f"{SINGLE_FILE}.index.json", f"{PICKLED_FILE}.index.json")
WEIGHT_FILES = (SINGLE_FILE, INDEX_FILES[0], PICKLED_FILE, INDEX_FILES[1])  # in order of preference
PICKLED_SUFFIXES = (".bin", ".pt", ".pth")


def shard_names(index: Path) -> list[str]:
    shards = read_json_object(index).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise ModelError(f"{index} has no weight_map")
    for name in shards.values():
        if not isinstance(name, str) or Path(name).name != name:
            raise ModelError(f"{index} names the shard {name!r}, which is not a file of its folder")
    return sorted(set(shards.values()))


def weight_files(folder: Path) -> list[Path]:
    """Returns the files that hold a folder's tensors, and raises if one is missing."""
    name = next((name for name in WEIGHT_FILES if (folder / name).is_file()), None)
    if name is None:
        refuse_lone_adapter(folder)
        raise ModelError(f"{folder} has neither {' nor '.join(WEIGHT_FILES)}")
    if name not in INDEX_FILES:
        return [folder / name]
    files = [folder / shard for shard in shard_names(folder / name)]
    for file in files:
        if not file.is_file():
            raise ModelError(f"{file} is missing, though {name} lists it")
    return files


def tensors_in(file: ModelFile) -> dict[str, SavedTensor]:
    """Returns the tensors of a safetensors or PyTorch file by name, without reading them."""
    with file.opened():
        refuse_lfs_pointer(file.path, file.read(0, 64).tobytes())
        if file.path.suffix not in PICKLED_SUFFIXES:
            return safetensors_in(file)
        from forerun.checkpoints.pickled import pickled_tensors_in  # It brings zipfile and pickle.

        return pickled_tensors_in(file)
