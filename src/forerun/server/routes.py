"""Defines the routes that run a model, in all protocols but Ollama's."""

import asyncio
from functools import cache, partial

from fastapi import Request, Response

from forerun import __version__
from forerun.chat.conversation import Conversation
from forerun.engine import Engine
from forerun.engine import Request as EngineRequest
from forerun.errors import ParameterError
from forerun.server import preparing
from forerun.server.bodies import Body
from forerun.server.chat.answer import ChatAnswer
from forerun.server.chat.request import ChatRequest, DetokenizeRequest, TokenizeRequest
from forerun.server.completions.answer import CompletionAnswer
from forerun.server.completions.request import CompletionRequest
from forerun.server.errors import ApiError, Json
from forerun.server.gate import MOST_BODY_BYTES
from forerun.server.infill import InfillAnswer, InfillRequest
from forerun.server.jobs import Job
from forerun.server.messages.answer import MessagesAnswer
from forerun.server.messages.request import MessagesRequest
from forerun.server.pooling import (
    ClassifyRequest,
    EmbeddingRequest,
    PoolingRequest,
    RerankRequest,
    ScoreRequest,
)
from forerun.server.responses.answer import ResponsesAnswer
from forerun.server.responses.request import ResponsesRequest
from forerun.server.served import Served, slots_of
from forerun.text.escaping import unmarked


async def chat_completions(body: ChatRequest, http: Request) -> Response:
    job, name = await _start_chat(body, http)
    return await ChatAnswer(body, job, name, Served.of(http).engine).response()


async def responses(body: ResponsesRequest, http: Request) -> Response:
    return await ResponsesAnswer(body, *await _start_chat(body, http)).response()


async def messages(body: MessagesRequest, http: Request) -> Response:
    return await MessagesAnswer(*await _start_chat(body, http)).response()


async def count_tokens(body: MessagesRequest, http: Request) -> Response:
    served = Served.of(http)

    def work() -> Response:
        return Json({"input_tokens": len(_chat_tokens(served.engine, body.conversation()))})

    return await served.prepare(body, 1, work, http)


async def completions(body: CompletionRequest, http: Request) -> Response:
    served = Served.of(http)
    name, adapter = served.chosen(body, http)
    work = partial(preparing.completion_requests, served.engine, body, adapter)
    requests = await served.prepare(body, slots_of(body, len(body.prompts)), work, http)
    return await CompletionAnswer(
        body, served.start(requests, http), name, served.engine
    ).response()


async def infill(body: InfillRequest, http: Request) -> Response:
    served = Served.of(http)
    name, adapter = served.chosen(body, http)
    request = await served.prepare(body, 1, partial(body.request, served.engine, adapter), http)
    return await InfillAnswer(body, served.start([request], http), name).response()


async def embeddings(body: EmbeddingRequest, http: Request) -> Response:
    return await pooled(body, http)


async def rerank(body: RerankRequest, http: Request) -> Response:
    return await pooled(body, http)


async def score(body: ScoreRequest, http: Request) -> Response:
    return await pooled(body, http)


async def classify(body: ClassifyRequest, http: Request) -> Response:
    return await pooled(body, http)


async def pooled(body: PoolingRequest, http: Request) -> Response:
    answer = await Served.of(http).pool(body, http)
    return await asyncio.to_thread(lambda: Json(answer()))


async def tokenize(body: TokenizeRequest, http: Request) -> Response:
    engine = Served.of(http).engine
    tokenizer = engine.tokenizer

    @cache
    def piece(token: int) -> dict[str, object]:
        """Describes a token as llama-server does, with bytes for part of a character."""
        text, utf8 = engine.speller.text(token), engine.speller.utf8(token)
        return {"id": token, "piece": text if text.encode() == utf8 else list(utf8)}

    def work() -> Response:
        if (body.prompt is None) == (body.messages is None):
            raise ParameterError("one of prompt, content and messages is needed", "prompt")
        if body.prompt is None:
            tokens = _chat_tokens(engine, body.conversation())
        else:
            tokens = tokenizer.encode(body.prompt, body.add_special_tokens)
        texts = tokenizer.convert_ids_to_tokens(tokens) if body.return_token_strs else None
        sizes = {"count": len(tokens), "max_model_len": engine.max_model_len}
        listed = list(map(piece, tokens)) if body.with_pieces else tokens
        return Json(sizes | {"tokens": listed, "token_strs": texts})

    return await Served.of(http).prepare(body, 1, work, http)


async def detokenize(body: DetokenizeRequest, http: Request) -> Response:
    engine = Served.of(http).engine

    def work() -> Response:
        tokens = engine.inputs.token_ids("tokens", body.tokens)
        return Json({"prompt": engine.tokenizer.decode(tokens)})

    return await Served.of(http).prepare(body, 1, work, http)


async def props(http: Request, model: str | None = None) -> Response:
    served = Served.of(http)
    engine, name = served.engine, served.chosen(Body(model=model), http)[0]
    settings = {"n_ctx": engine.max_model_len, "params": engine.inputs.model_defaults}
    return Json(
        {
            "model_alias": name,
            "default_generation_settings": settings,
            "total_slots": engine.config.max_num_seqs,
            "modalities": {"vision": bool(engine.inputs.images.encoder), "audio": False},
            "chat_template": engine.tokenizer.chat_template or "",
            "bos_token": engine.tokenizer.bos_token or "",
            "eos_token": engine.tokenizer.eos_token or "",
            "build_info": f"Forerun {__version__}",
        }
    )


async def tokenizer_info(http: Request, model: str | None = None) -> Response:
    served = Served.of(http)
    served.chosen(Body(model=model), http)
    tokenizer = served.engine.tokenizer
    facts = {
        "model_max_length": served.engine.max_model_len,
        "tokenizer_class": "TokenizersBackend",
    }
    return Json(tokenizer.special_tokens_map | facts | {"chat_template": tokenizer.chat_template})


async def _start_chat(
    body: ChatRequest | ResponsesRequest | MessagesRequest, http: Request
) -> tuple[Job, str]:
    """Returns the job, and the model's name."""
    served = Served.of(http)
    name, adapter = served.chosen(body, http)

    def work() -> EngineRequest:
        return preparing.chat_request(served.engine, body, body.conversation(), adapter)

    return served.start([await served.prepare(body, slots_of(body, 1), work, http)], http), name


def _chat_tokens(engine: Engine, conversation: Conversation) -> list[int]:
    prompt = engine.chat_inputs.rendered(conversation)
    if len(unmarked(prompt.text)) > 2 * MOST_BODY_BYTES:  # It passed the gate as an image.
        raise ApiError(f"the messages have over {MOST_BODY_BYTES >> 19} MiB of text", 413)
    return engine.chat_inputs.tokens(prompt)
