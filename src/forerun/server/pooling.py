"""Defines the bodies and the answers of /v1/embeddings and /v1/rerank."""

import base64
import secrets
import time
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, StrictInt

from forerun.engine import Engine, Request
from forerun.server.bodies import Body, InPieces, Open, Phrase, TokenIds

MOST_TEXTS = 2048  # of one request, as at OpenAI
Several = Field(min_length=1, max_length=MOST_TEXTS)


def _usage(requests: list[Request]) -> dict[str, int]:
    count = sum(len(each.prompt.tokens) for each in requests)
    return {"prompt_tokens": count, "total_tokens": count}


class EmbeddingRequest(Body):
    unsupported: ClassVar = dict.fromkeys(
        ("messages", "normalize", "use_activation"), "send input, which is pooled as the model says"
    )
    input: (
        str
        | Annotated[list[str], Several, InPieces]
        | Annotated[list[StrictInt], Field(min_length=1), InPieces]
        | Annotated[list[TokenIds], Several, InPieces]
    )
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: StrictInt | None = None
    truncate_prompt_tokens: StrictInt | None = None
    cache_salt: Phrase | None = None

    @property
    def texts(self) -> list[Any]:
        is_one = isinstance(self.input, str) or isinstance(self.input[0], int)
        return [self.input] if is_one else list(self.input)

    def requests(self, engine: Engine) -> list[Request]:
        salt = {"cache_salt": self.cache_salt}
        prompts = [
            salt | {"prompt" if isinstance(each, str) else "prompt_token_ids": each}
            for each in self.texts
        ]
        inputs = engine.pooling_inputs
        return inputs.embeddings(prompts, self.truncate_prompt_tokens, self.dimensions)

    def answer(self, requests: list[Request], model: str) -> dict[str, Any]:
        def written(request: Request) -> object:
            if self.encoding_format == "base64":
                return base64.b64encode(request.pooled().astype("<f4").tobytes()).decode()
            return request.pooled().tolist()

        data = [
            {"object": "embedding", "index": index, "embedding": written(request)}
            for index, request in enumerate(requests)
        ]
        heading = {"id": f"embd-{secrets.token_hex(12)}", "created": int(time.time())}
        return heading | {"object": "list", "model": model, "data": data, "usage": _usage(requests)}


class Document(Open):
    text: str


class RerankRequest(Body):
    unsupported: ClassVar = {}
    query: str
    documents: Annotated[list[str | Document], Several, InPieces]
    top_n: Annotated[StrictInt, Field(ge=0)] | None = None  # 0 for all, as in vLLM
    return_documents: bool = True
    truncate_prompt_tokens: StrictInt | None = None

    @property
    def texts(self) -> list[str]:
        return [each if isinstance(each, str) else each.text for each in self.documents]

    def requests(self, engine: Engine) -> list[Request]:
        pairs = [(self.query, text) for text in self.texts]
        return engine.pooling_inputs.scores(pairs, self.truncate_prompt_tokens)

    def answer(self, requests: list[Request], model: str) -> dict[str, Any]:
        scores, texts = [request.pooled().item() for request in requests], self.texts
        best = sorted(range(len(scores)), key=lambda index: -scores[index])[: self.top_n or None]
        results = [
            {"index": index, "relevance_score": scores[index]}
            | ({"document": {"text": texts[index]}} if self.return_documents else {})
            for index in best
        ]
        name = f"rerank-{secrets.token_hex(12)}"
        return {"id": name, "model": model, "results": results, "usage": _usage(requests)}
