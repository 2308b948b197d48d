"""Lists the image encoders, by the model type of the checkpoint's config."""

from forerun.models.vision.gemma4 import Gemma4
from forerun.models.vision.parts import Vision
from forerun.models.vision.qwen3_5 import Qwen35
from forerun.models.vision.qwen3_vl import Qwen3Vl
from forerun.models.vision.smolvlm import SmolVlm

VISIONS: dict[str, type[Vision]] = {
    "idefics3": SmolVlm,
    "smolvlm": SmolVlm,
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen4", "qwen4_exp", "qwen4_moe"), Qwen35),
    "qwen3_vl": Qwen3Vl,
    "qwen3_vl_moe": Qwen3Vl,
    "gemma4": Gemma4,
}
