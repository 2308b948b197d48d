"""Defines the bodies of Ollama's routes, and makes the engine's requests of them."""

import math
import re
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AliasChoices, BeforeValidator, Field, StrictInt, model_validator

from forerun.chat.conversation import Conversation, Json
from forerun.checkpoints.stores.ollama import DEFAULTS
from forerun.engine import Engine, Request
from forerun.errors import ParameterError
from forerun.graph.lora import Adapter
from forerun.sampling.structured import StructuredOutputsParams
from forerun.server import bodies, preparing
from forerun.server.bodies import Alternatives, Generation, InPieces, Open, Steering, TokenIds
from forerun.server.chat.request import Tools
from forerun.server.formats import Format
from forerun.server.pooling import MOST_TEXTS, PoolingRequest
from forerun.server.synonyms import with_usual_names

UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
NUMBER = r"(?:\d+(?:\.\d*)?|\.\d+)"
TERM = re.compile(rf"({NUMBER})({'|'.join(sorted(UNITS, key=len, reverse=True))})")
CENTURY = 3e9  # seconds


def duration(given: object) -> float:
    """Returns the seconds of a number, or of a text such as 1h30m. A negative one is for ever."""
    text = str(given).strip()[:64]
    digits = text.removeprefix("-")
    if type(given) in (int, float) and given == given:
        seconds = min(abs(given), CENTURY)  # type: ignore[arg-type]
    elif re.fullmatch(NUMBER, digits):
        seconds = float(digits)
    elif digits and not TERM.sub("", digits):
        seconds = sum(float(count) * UNITS[unit] for count, unit in TERM.findall(digits))
    else:
        raise ValueError(f"keep_alive must be seconds or a time such as 5m, got {given!r:.80}")
    return math.inf if seconds >= CENTURY or (seconds and digits != text) else float(seconds)


KeepAlive = Annotated[float, BeforeValidator(duration)] | None
Images = Annotated[list[str], InPieces] | None  # in base64


class Named(Open):
    """Holds the name of a model to show, pull or delete."""

    model: str = Field(validation_alias=AliasChoices("model", "name"))
    stream: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _without_blanks(cls, given: Any) -> Any:
        """Go's client sends both names, one of them empty."""
        return {k: v for k, v in given.items() if v != ""} if isinstance(given, dict) else given


class Message(Open):
    role: str
    content: str | None = None
    thinking: str | None = None
    images: Images = None
    tool_calls: Annotated[list[Json], InPieces] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None

    def as_turn(self) -> Json:
        text = self.content or ""
        urls = [{"url": f"data:;base64,{each}"} for each in self.images or ()]
        parts = [{"type": "image_url", "image_url": url} for url in urls]
        others = {
            "reasoning": self.thinking,
            "tool_calls": [{"type": "function"} | _stated(call) for call in self.tool_calls or ()],
            "name": self.tool_name,
            "tool_call_id": self.tool_call_id,
        }
        content = [*parts, {"type": "text", "text": text}] if parts else text
        return {"role": self.role.lower(), "content": content} | _stated(others)


def _stated(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value}


class OllamaRequest(Generation, Steering):
    """Holds what the requests to chat and to generate share."""

    n: Literal[1] | None = None
    stream: bool | None = True
    format: Literal["json", ""] | Json | None = None
    system: str | None = None
    truncate: bool | None = None
    keep_alive: KeepAlive = None
    logprobs: bool | None = None
    top_logprobs: Alternatives | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_other_servers(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        fields = with_usual_names(given | {"format": None}, cls.model_fields)
        if isinstance(limit := fields.get("max_tokens"), int) and limit <= 0:
            fields["max_tokens"] = -1
        if fields.get("repetition_penalty") == 0:
            fields["repetition_penalty"] = 1
        fields.pop("penalize_newline", None)  # Ollama has dropped it.
        if isinstance(stops := fields.get("stop"), list):
            fields["stop"] = [each for each in stops if each != ""]
        return fields | {"format": given.get("format")}

    @property
    def is_empty(self) -> bool:
        """Says whether it asks only that the model be loaded."""
        raise NotImplementedError

    def request(self, engine: Engine, adapter: Adapter | None) -> Request:
        raise NotImplementedError

    def _own_fields(self, engine: Engine, endings: list[int] | None = None) -> Json:
        """Returns fields of SamplingParams. As in Ollama, a stop may be a special token."""
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or []
        ids = [*(self.stop_token_ids or ()), *engine.inputs.special_among(stops), *(endings or ())]
        logprobs = (self.top_logprobs or 0) if self.logprobs else None
        return {"stop_token_ids": ids, "logprobs": logprobs}

    def _structure(self) -> StructuredOutputsParams | None:
        if not self.format:
            return None
        schema = None if self.format == "json" else self.format
        return Format(type="json_object", schema=schema).structure("format")

    def _chat_request(
        self, engine: Engine, adapter: Adapter | None, turns: list[Json], **options: Any
    ) -> Request:
        if self.system and turns[0]["role"] != "system":
            turns = [{"role": "system", "content": self.system}, *turns]
        chat = Conversation(turns, answer=self.answer_options(), **options)
        chat.variables = self.chat_template_kwargs or {}
        chat.may_shorten, chat.sampling = self.truncate is not False, self._own_fields(engine)
        chat.answer.structure = self._structure()
        chat.allow_calls(None, must_call=False, may_call_many=True)
        return preparing.chat_request(engine, self, chat, adapter, _defaults(engine))


def _defaults(engine: Engine) -> Json:
    return DEFAULTS | engine.inputs.model_defaults


class ChatRequest(OllamaRequest):
    messages: Annotated[list[Message], Field(max_length=bodies.MOST_MESSAGES), InPieces] = []  # noqa: RUF012
    tools: Tools | None = None

    @property
    def is_empty(self) -> bool:
        return not self.messages

    def request(self, engine: Engine, adapter: Adapter | None) -> Request:
        turns = [each.as_turn() for each in self.messages]
        # A last message of the assistant's is the beginning of the answer.
        goes_on = turns[-1].keys() == {"role", "content"} and turns[-1]["role"] == "assistant"
        if goes_on and not turns[-1]["content"] and len(turns) > 1:
            turns, goes_on = turns[:-1], False
        tools = [tool.as_function() for tool in self.tools] if self.tools else None
        ending = {"continue_final_message": goes_on, "add_generation_prompt": not goes_on}
        return self._chat_request(engine, adapter, turns, tools=tools, **ending)


class GenerateRequest(OllamaRequest):
    prompt: str = ""
    suffix: str | None = None
    images: Images = None
    raw: bool | None = None
    context: TokenIds | None = None

    @property
    def is_empty(self) -> bool:
        return not (self.prompt or self.suffix or self.images)

    def request(self, engine: Engine, adapter: Adapter | None) -> Request:
        if engine.tokenizer.templates and not (self.raw or self.suffix):
            turn = Message(role="user", content=self.prompt, images=self.images).as_turn()
            return self._chat_request(engine, adapter, [turn], context=self.context or ())
        unread = ["images", *(["system", "context"] if not self.suffix else [])]
        if given := [name for name in unread if getattr(self, name)]:
            raise ParameterError(
                f"{given[0]} needs a chat template, and no raw or suffix", given[0]
            )
        own = self._own_fields(engine, engine.infill.endings if self.suffix else None)
        own["structured_outputs"] = self._structure()
        params = preparing.sampling_params(engine, self, own, _defaults(engine))
        if self.suffix:
            prompt = preparing.infill_prompt(engine, params, self.prompt, self.suffix)
        else:
            prompt = engine.inputs.text_prompt(self.prompt)
        return preparing.raw_requests(engine, self, params, [prompt], adapter, bool(self.stream))[0]


class EmbedRequest(PoolingRequest):
    """Holds the request of /api/embed, whose vectors have the length 1."""

    harmless: ClassVar = PoolingRequest.harmless | {"prompt"}
    input: str | Annotated[list[str], Field(max_length=MOST_TEXTS), InPieces] | None = None
    truncate: bool | None = None
    dimensions: StrictInt | None = None
    keep_alive: KeepAlive = None

    @property
    def texts(self) -> list[str]:
        return [self.input] if isinstance(self.input, str) and self.input else [*(self.input or ())]

    def _requests(self, engine: Engine, truncation: int | None) -> list[Request]:
        limit = None if self.truncate is False else truncation or -1
        return engine.pooling_inputs.embeddings(self.texts, limit, self.dimensions or None, True)

    def answer(self, requests: list[Request], model: str) -> Json:
        count = sum(len(each.prompt.tokens) for each in requests)
        vectors = [each.pooled().tolist() for each in requests]
        return {"model": self.model or model, "embeddings": vectors, "prompt_eval_count": count}


class EmbeddingsRequest(PoolingRequest):
    """Holds the request of the older /api/embeddings, whose one vector is not normalized."""

    prompt: str = ""
    keep_alive: KeepAlive = None

    @property
    def texts(self) -> list[str]:
        return [self.prompt] if self.prompt else []

    def _requests(self, engine: Engine, truncation: int | None) -> list[Request]:
        return engine.pooling_inputs.embeddings(self.texts, truncation or -1, None, False)

    def answer(self, requests: list[Request], model: str) -> Json:
        return {"embedding": requests[0].pooled().tolist() if requests else []}
