"""Lists what a model can be asked for, and says how one that pools makes its results."""

from enum import Enum
from typing import Any, NamedTuple

from forerun.errors import ParameterError

IF_IT_FITS = "if it fits"  # As a message format: a pair takes any template that shows both texts.


class Capability(Enum):
    """Each value completes "this model can ...", and then says how to ask for it."""

    GENERATE = "generate text", "LLM.generate, LLM.chat, forerun chat or /v1/chat/completions"
    EMBED = "embed texts", "LLM.embed, forerun embed or /v1/embeddings"
    SCORE = "score documents for a query", "LLM.score or /v1/rerank"
    CLASSIFY = "classify texts", "LLM.classify"

    def require(self, wanted: "Capability", model: str) -> None:
        """Raises unless this capability, which is the model's, is the one that is wanted."""
        if self is wanted or (self, wanted) == (Capability.SCORE, Capability.CLASSIFY):
            return
        message = f"{model} cannot {wanted.value[0]}. It can {', with '.join(self.value)}."
        if (self, wanted) == (Capability.GENERATE, Capability.EMBED):
            message += " To embed with it all the same, load it with runner='pooling'."
        raise ParameterError(message, "model")


class Dense(NamedTuple):
    """Describes one of the layers that an embedding goes through once it is pooled."""

    name: str  # of its tensors
    width: int
    has_bias: bool = False
    activation: str = "Identity"  # as PyTorch names it
    folder: str = ""  # that holds its weights, within the model's


class Pooling(NamedTuple):
    """Says how a text's rows become its one result."""

    capability: Capability
    mode: str  # as sentence-transformers names it
    normalizes: bool  # an embedding to the length 1, or a score by the sigmoid
    max_length: int | None = None  # of the texts that the model is meant for
    prefix: str = ""  # It goes before an input, or else is its system message.
    lowercases: bool = False
    message_format: str = ""  # With one, each input goes through the chat template.
    template_options: dict[str, Any] | None = None
    truncate_dim: int = 0  # An embedding is cut to this length, and is not normalized again.
    labels: int = 0  # of a classifier
    activation: str = ""  # of a classification: identity, sigmoid or softmax
    dense: tuple[Dense, ...] = ()
    # A score is the logit in the first of these rows of the head, less that in any second.
    verdicts: tuple[int, ...] = ()
    head_rows: int = 0  # If it is not 0, the head is a matrix of its own that has only so many.
