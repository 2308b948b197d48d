"""Writes the answer of /v1/messages."""

from collections.abc import Iterator

from forerun.chat.calls import Kind
from forerun.chat.turn import Change, ContentBlock, Stage, new_id
from forerun.server.answer import Json, compact, named_events
from forerun.server.errors import ApiError
from forerun.server.jobs import Job
from forerun.server.turn_answer import TurnAnswer

# Claude Code ends a stream that has had only pings for 90 seconds or more, by its version.
ONLY_PINGS_SECONDS = 60
DELTAS = {
    Kind.REASONING: ("thinking_delta", "thinking"),
    Kind.CONTENT: ("text_delta", "text"),
    Kind.CALL: ("input_json_delta", "partial_json"),
}


class MessagesAnswer(TurnAnswer):
    def __init__(self, job: Job, model: str) -> None:
        super().__init__(job)
        self._heading: Json = {
            "id": new_id("msg"),
            "type": "message",
            "role": "assistant",
            "model": model,
        }

    def final(self) -> Json:
        content = [_content(block, block.text) for block in self.turn.sound_blocks]
        return self._heading | {"content": content, **self._ending(), "usage": self._usage()}

    async def whole(self) -> str:
        """Puts each call's arguments in as they were written, since parsing would round numbers."""
        text = await super().whole()
        for block in self.turn.sound_blocks:
            if block.kind is Kind.CALL:
                empty = compact(_content(block, ""))
                text = text.replace(empty, empty.removesuffix("{}}") + block.text + "}")
        return text

    def opening(self) -> str:
        message: Json = self._heading | {"content": [], "stop_reason": None, "stop_sequence": None}
        message["usage"] = self._usage()
        return named_events([{"type": "message_start", "message": message}])

    def ping(self, silence: float) -> str:
        """Adds an empty delta after a long silence, since Anthropic's clients drop pings unseen."""
        changes = self.turn.grow_by_nothing() if silence >= ONLY_PINGS_SECONDS else []
        deltas = [event for change in changes for event in self.events_of(change)]
        return named_events([{"type": "ping"}, *deltas])

    def closing(self, error: ApiError | None) -> str:
        if error:
            return named_events([error.anthropic_body()])
        ending = {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        return named_events([ending, {"type": "message_stop"}])

    def events_of(self, change: Change) -> Iterator[Json]:
        stage, block, text = change
        if stage is Stage.BEGIN:
            content = _content(block, "")
            yield {"type": "content_block_start", "index": block.index, "content_block": content}
        elif stage is Stage.GROW:
            kind, key = DELTAS[block.kind]
            delta = {"type": kind, key: text}
            yield {"type": "content_block_delta", "index": block.index, "delta": delta}
        else:
            if block.kind is Kind.REASONING:
                delta = {"type": "signature_delta", "signature": block.key}
                yield {"type": "content_block_delta", "index": block.index, "delta": delta}
            yield {"type": "content_block_stop", "index": block.index}

    def _ending(self) -> Json:
        assert self.output is not None
        reason, sequence = "end_turn", self.output.stop_reason
        if self.output.finish_reason == "length":
            is_at_limit = self.output_tokens == self.job.requests[0].params.max_tokens
            reason = "max_tokens" if is_at_limit else "model_context_window_exceeded"
        elif self.turn.has_calls:
            reason = "tool_use"
        elif isinstance(sequence, str):
            reason = "stop_sequence"
        matched = sequence if reason == "stop_sequence" else None
        return {"stop_reason": reason, "stop_sequence": matched}

    def _usage(self) -> Json:
        """Anthropic's input_tokens leaves out those that came from the cache."""
        return {
            "input_tokens": self.prompt_tokens - self.cached_tokens,
            "cache_read_input_tokens": self.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.output_tokens,
        }


def _content(block: ContentBlock, text: str) -> Json:
    if block.kind is Kind.CALL:
        return {"type": "tool_use", "id": f"toolu_{block.key}", "name": block.name, "input": {}}
    if block.kind is Kind.REASONING:  # Clients drop a block that has no signature.
        return {"type": "thinking", "thinking": text, "signature": block.key if text else ""}
    return {"type": "text", "text": text}
