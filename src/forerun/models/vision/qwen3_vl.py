"""Builds Qwen3-VL's image encoder, which is Qwen3.5's with deep features ("DeepStack").

The results of a few blocks each go through a merger of their own, and the decoder adds those to an
image's rows after its first layers.
"""

from collections.abc import Mapping
from functools import cached_property

from forerun.graph.graph import HIDDEN_STATE, Graph
from forerun.graph.ops.elementwise import Slice
from forerun.graph.ops.rows import Input
from forerun.model_config import Keys, ModelConfig
from forerun.models.vision import parts
from forerun.models.vision.qwen3_5 import TOWER, Qwen35

DEEP_KEY = "deepstack_visual_indexes"


def deep_blocks(config: ModelConfig) -> list[int]:
    """Returns the block that each further merger reads, given the encoder's config."""
    blocks = config.get(DEEP_KEY, [8, 16, 24])
    is_list = isinstance(blocks, list) and all(isinstance(block, int) for block in blocks)
    if not is_list or len(set(blocks)) < len(blocks):
        raise config.error(f"{DEEP_KEY} must be a list of different blocks, got {blocks!r:.80}")
    return list(blocks)


class Qwen3Vl(Qwen35):
    KEYS = Keys(Qwen35.KEYS, read=DEEP_KEY)
    ROOT = TOWER

    def __init__(self, settings: parts.VisionSettings, tokens: Mapping[str, str]) -> None:
        super().__init__(settings, tokens)
        blocks, depth = deep_blocks(self.config), self.model.num_layers
        if not all(0 <= block < depth for block in blocks):
            raise self.config.error(f"{DEEP_KEY}={blocks!r:.80} does not fit {depth} blocks")
        # Features reach the decoder by rising block, in whatever order their mergers are listed.
        self._mergers = {
            block: f"{TOWER}.deepstack_merger_list.{blocks.index(block)}"
            for block in sorted(blocks)
        }
        self.rules = self.rules._replace(num_deep_features=len(blocks))

    @cached_property
    def trunk(self) -> Graph:
        deep = {name: self.block_results[block] for block, name in self._mergers.items()}
        return Graph({HIDDEN_STATE: self.encoded(), **deep})

    @cached_property
    def head(self) -> Graph:
        width, period = self.model.width, self.model.width * len(self.trunk.outputs)
        squares = Input(parts.SQUARES, self.merge**2 * period)
        last, *earlier = (Slice(squares, at, width, period) for at in range(0, period, width))
        # These mergers norm a whole square, where the last one norms each patch.
        deep = {
            name: self.merged(self.model.norm(x, f"{name}.norm"), name)
            for name, x in zip(self._mergers.values(), earlier, strict=True)
        }
        return Graph({HIDDEN_STATE: self.projected(last), **deep})
