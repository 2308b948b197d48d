"""Defines the bodies and the answers of the routes that embed, rerank and score."""

import base64
import itertools
import secrets
import time
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AliasChoices, Discriminator, Field, StrictInt, Tag

from forerun.engine import Engine, Request
from forerun.errors import ParameterError, PromptTooLongError
from forerun.server.bodies import Body, InPieces, Open, Phrase, TokenIds
from forerun.server.fields import HARMLESS, POOLING_FIELDS

MOST_TEXTS = 2048  # of one request, as at OpenAI
Several = Field(min_length=1, max_length=MOST_TEXTS)
Texts = str | Annotated[list[str], Several, InPieces]
Count = Annotated[StrictInt, Field(ge=0)]  # 0 for no limit, as in vLLM
CUT_TOKENS = 8  # The last tokens before a cut may be encoded otherwise.
FOREIGN_IDS = (
    "the token ids cannot be this model's encoding of a text. LangChain's OpenAIEmbeddings sends "
    "another tokenizer's, unless it gets check_embedding_ctx_length=False. To embed ids as they "
    "are, set add_special_tokens to false."
)


def _form_of(given: object) -> str:
    """Tells the forms of `input` apart, so that an error is about the one that was meant."""
    match given:
        case [int(), *_]:
            return "token ids"
        case [list(), *_]:
            return "lists of ids"
    return "many texts" if isinstance(given, list) else "one text"


def _usage(requests: list[Request]) -> dict[str, int]:
    count = sum(len(each.prompt.tokens) for each in requests)
    return {"prompt_tokens": count, "total_tokens": count}


def _listing(prefix: str, model: str, data: list[Any], requests: list[Request]) -> dict[str, Any]:
    heading = {"id": f"{prefix}-{secrets.token_hex(12)}", "created": int(time.time())}
    return heading | {"object": "list", "model": model, "data": data, "usage": _usage(requests)}


class PoolingRequest(Body):
    """Holds what the requests to a model that pools share."""

    unsupported: ClassVar = POOLING_FIELDS
    harmless: ClassVar = HARMLESS | {"options", "cache_salt"}
    truncate_prompt_tokens: StrictInt | None = None
    use_activation: bool | None = None

    @property
    @abstractmethod
    def texts(self) -> list[Any]: ...

    @abstractmethod
    def answer(self, requests: list[Request], model: str) -> dict[str, Any]: ...

    @abstractmethod
    def _requests(self, engine: Engine, truncation: int | None) -> list[Request]: ...

    def requests(self, engine: Engine, truncation: int | None) -> list[Request]:
        """Returns a request for each text. `truncation` is the server's, for a body with none."""
        own = self.truncate_prompt_tokens
        try:
            return self._requests(engine, truncation if own is None else own)
        except PromptTooLongError as error:
            error.args = (f"{error} Or start the server with --truncate-prompt-tokens=-1.",)
            raise


class EmbeddingRequest(PoolingRequest):
    input: Annotated[
        Annotated[str, Tag("one text")]
        | Annotated[list[str], Several, InPieces, Tag("many texts")]
        | Annotated[TokenIds, Tag("token ids")]
        | Annotated[list[TokenIds], Several, InPieces, Tag("lists of ids")],
        Discriminator(_form_of),
    ]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: StrictInt | None = None
    add_special_tokens: bool | None = None
    cache_salt: Phrase | None = None

    @property
    def texts(self) -> list[Any]:
        is_one = isinstance(self.input, str) or isinstance(self.input[0], int)
        return [self.input] if is_one else list(self.input)

    def _requests(self, engine: Engine, truncation: int | None) -> list[Request]:
        is_text, is_bare = isinstance(self.texts[0], str), self.add_special_tokens is False
        if is_text and is_bare:
            raise ParameterError(
                "add_special_tokens can be false only for token ids", "add_special_tokens"
            )
        if not is_text and not is_bare:
            _require_own_ids(engine, self.texts)
        key = "prompt" if is_text else "prompt_token_ids"
        prompts = [{key: each, "cache_salt": self.cache_salt} for each in self.texts]
        inputs = engine.pooling_inputs
        return inputs.embeddings(prompts, truncation, self.dimensions, self.use_activation)

    def answer(self, requests: list[Request], model: str) -> dict[str, Any]:
        def written(request: Request) -> object:
            if self.encoding_format == "base64":
                return base64.b64encode(request.pooled().astype("<f4").tobytes()).decode()
            return request.pooled().tolist()

        data = [
            {"object": "embedding", "index": index, "embedding": written(request)}
            for index, request in enumerate(requests)
        ]
        return _listing("embd", model, data, requests)


def _require_own_ids(engine: Engine, lists: Sequence[list[int]]) -> None:
    """Refuses another tokenizer's ids, which would give a meaningless vector. This model's have
    the special tokens that it puts round a text or, if it puts none, encode their own text.
    """
    tokenizer = engine.tokenizer
    (sample,) = engine.pooling_inputs.embeddings(["a"], -1)
    tokens, added, size = sample.prompt.tokens, tokenizer.added_token_ids, len(tokenizer)
    frame = {place: tokens[place] for place in (0, -1) if tokens[place] in added}

    def is_own(ids: list[int]) -> bool:
        if min(ids) < 0 or max(ids) >= size:
            return False
        if frame:
            return all(ids[place] == token for place, token in frame.items())
        beginning = ids[: engine.max_model_len]
        again = tokenizer.encode(tokenizer.decode(beginning), add_special_tokens=False)
        sure = len(beginning) - CUT_TOKENS * (len(ids) > len(beginning))
        return again[:sure] == beginning[:sure]

    for index, ids in enumerate(lists):
        if ids and not is_own(ids):
            raise ParameterError(f"text {index}: {FOREIGN_IDS}", "input")


class ClassifyRequest(PoolingRequest):
    input: Texts
    _labels: Mapping[str, Any] = {}

    @property
    def texts(self) -> list[str]:
        return [self.input] if isinstance(self.input, str) else self.input

    def _requests(self, engine: Engine, truncation: int | None) -> list[Request]:
        self._labels = engine.model.config.section("id2label").values
        return engine.pooling_inputs.classifications(self.texts, truncation, self.use_activation)

    def answer(self, requests: list[Request], model: str) -> dict[str, Any]:
        data = [
            {"index": index, "label": self._label(probs.argmax())}
            | {"probs": probs.tolist(), "num_classes": len(probs)}
            for index, probs in enumerate(each.pooled() for each in requests)
        ]
        return _listing("classify", model, data, requests)

    def _label(self, index: object) -> object:
        """Returns a label's name. transformers saves none that it has made up itself."""
        return self._labels.get(str(index), f"LABEL_{index}")


class Document(Open):
    text: str


class PairsRequest(PoolingRequest):
    """Holds what the requests that score pairs of a query and a document share."""

    max_tokens_per_query: Count | None = None
    max_tokens_per_doc: Count | None = None

    @property
    @abstractmethod
    def query_texts(self) -> list[str]: ...

    def _requests(self, engine: Engine, truncation: int | None) -> list[Request]:
        queries = _beginnings(engine, self.query_texts, self.max_tokens_per_query)
        texts = _beginnings(engine, self.texts, self.max_tokens_per_doc)
        if len(queries) not in (1, len(texts)):
            raise ParameterError("there must be one query, or one for each document", "queries")
        pairs = list(zip(itertools.cycle(queries), texts))
        return engine.pooling_inputs.scores(pairs, truncation, self.use_activation)


def _beginnings(engine: Engine, texts: list[str], most_tokens: int | None) -> list[str]:
    """Cuts each text after `most_tokens` tokens."""
    if not most_tokens:
        return texts
    for text in texts:
        text.encode()  # Half of a surrogate pair raises a ValueError here, and not a TypeError.
    encodings = engine.tokenizer.backend.encode_batch(texts, add_special_tokens=False)
    return [
        text[: each.offsets[most_tokens - 1][1]] if len(each) > most_tokens else text
        for text, each in zip(texts, encodings, strict=True)
    ]


class ScoreRequest(PairsRequest):
    """Holds vLLM's request, whose two sides have had several names."""

    queries: Texts = Field(validation_alias=AliasChoices("queries", "text_1", "data_1"))
    documents: Texts = Field(
        validation_alias=AliasChoices("documents", "items", "text_2", "data_2")
    )

    @property
    def query_texts(self) -> list[str]:
        return [self.queries] if isinstance(self.queries, str) else self.queries

    @property
    def texts(self) -> list[str]:
        return [self.documents] if isinstance(self.documents, str) else self.documents

    def answer(self, requests: list[Request], model: str) -> dict[str, Any]:
        data = [
            {"object": "score", "index": index, "score": request.pooled().item()}
            for index, request in enumerate(requests)
        ]
        return _listing("score", model, data, requests)


class RerankRequest(PairsRequest):
    query: str
    documents: Annotated[list[str | Document], Several, InPieces]
    top_n: Count | None = Field(None, validation_alias=AliasChoices("top_n", "top_k"))
    return_documents: bool = True

    @property
    def query_texts(self) -> list[str]:
        return [self.query]

    @property
    def texts(self) -> list[str]:
        return [each if isinstance(each, str) else each.text for each in self.documents]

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
