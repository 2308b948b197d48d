"""Runs a model through transformers in float32, as an independent reference."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.errors import import_extra
from forerun.quantization.formats import unpack_matrix
from forerun.runner.runner import Runner


class Divergence(NamedTuple):
    position: int  # in the output
    expected: int
    found: int
    margin: float  # how far the reference's logit for its own token is above that for ours


def import_transformers() -> Any:
    import_extra("torch", "compare")
    transformers = import_extra("transformers", "compare")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


class Reference:
    def __init__(self, runner: Runner) -> None:
        """Where Forerun has rounded a weight, the reference gets the rounded one. What is left of
        a difference is then the engine's doing, and not the cost of quantization.
        """
        transformers = import_transformers()
        import torch

        model = runner.model
        self._model = transformers.AutoModelForCausalLM.from_pretrained(
            model.folder, dtype=torch.float32, trust_remote_code=False
        )
        parameters = self._model.state_dict()
        for weight, format in model.layout.formats.items():
            if format.name not in ("float32", model.tensors.stored_format(weight)):
                begin, end = model.layout.extents[weight]
                rounded = unpack_matrix(format, runner.packed[begin:end], *weight.shape)
                parameters[weight.name].copy_(torch.from_numpy(rounded))

    def logits(self, tokens: list[int]) -> NDArray[np.float32]:
        """[tokens, vocabulary]"""
        import torch

        with torch.inference_mode():
            rows: NDArray[np.float32] = self._model(torch.tensor([tokens])).logits[0].numpy()
        return rows

    def first_divergence(self, prompt: list[int], ours: list[int]) -> Divergence | None:
        """Up to the first difference, one pass over our tokens is the reference's greedy run."""
        rows = self.logits(prompt + ours[:-1])[len(prompt) - 1 :]
        for index, (logits, found) in enumerate(zip(rows, ours, strict=True)):
            expected = int(logits.argmax())
            if expected != found:
                return Divergence(index, expected, found, float(logits[expected] - logits[found]))
        return None
