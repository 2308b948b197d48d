"""Builds one sample's output. Every token goes through `commit`, which decides where it ends."""

from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from forerun.errors import ParameterError
from forerun.outputs import CompletionOutput, Logprob, SpecDecodeMetrics
from forerun.sampling.guide import Guide
from forerun.sampling.params import SamplingParams
from forerun.text.detokenizer import Detokenizer
from forerun.text.stops import Stop, StopMatcher


class Completion:
    """Holds one sample's tokens, text and logprobs, and decides when it ends."""

    def __init__(
        self,
        index: int,
        params: SamplingParams,
        max_tokens: int,
        eos_tokens: Collection[int],
        detokenizer: Detokenizer | None,
        guide: Guide | None = None,
        counts_drafts: bool = False,
    ) -> None:
        self.index, self.max_tokens, self.guide = index, max_tokens, guide
        self._params, self._detokenizer = params, detokenizer
        self._eos_tokens = () if params.ignore_eos else eos_tokens
        self._stop_tokens = frozenset(params.stop_token_ids or ())
        self.ending_tokens = self._stop_tokens.union(self._eos_tokens)
        self._stop_matcher = StopMatcher(params.stop) if params.stop else None
        self.token_ids: list[int] = []
        self.finish_reason: str | None = None
        self.awaits_guide = False  # Whether its newest token ends it is not yet known.
        self._stop_reason: int | str | None = None
        self.text = ""  # with the special tokens that mark a chat's reasoning and calls
        self._markers: list[tuple[int, int]] = []  # their ranges, which an output's text skips
        self._logprobs: list[dict[int, Logprob]] = []
        self._cumulative_logprob = 0.0
        self._taken_tokens = self._taken_text = 0
        self._draft_counts = SpecDecodeMetrics() if counts_drafts else None
        self._hidden_states: list[NDArray[np.float32]] = []  # of the tokens that are not yet taken
        self.error: ValueError | None = None
        self._drafted: list[tuple[int, int]] = []  # ranges of the text that is not yet taken

    def commit(
        self,
        token: int,
        logprobs: dict[int, Logprob] | None,
        drafted: bool = False,
        hidden_state: NDArray[np.float32] | None = None,
    ) -> None:
        """Appends a token, and ends the sample if a stop condition is met."""
        if hidden_state is not None:
            self._hidden_states.append(hidden_state)
        text_begin = len(self.text)
        self.token_ids.append(token)
        if logprobs:
            self._logprobs.append(logprobs)
            self._cumulative_logprob += logprobs[token].logprob
        is_eos = token in self._eos_tokens
        stops = is_eos or (token in self._stop_tokens and not (self.guide and self.guide.is_open))
        piece = ""
        if self._detokenizer and (not stops or self._params.include_stop_str_in_output):
            piece = self._detokenizer.push(token)
        if self.guide and not stops:
            self.guide.advance(token, piece)
        if self._detokenizer and (name := self._detokenizer.marker_name(token)):
            end = text_begin + len(piece)
            self._markers.append((max(text_begin, end - len(name)), end))
        self._add_text(piece, token)
        if drafted:
            self._drafted.append((text_begin, len(self.text)))
        if stops:
            self.finish("stop", None if is_eos else token)
        else:
            self.end_if_complete()

    def end_if_complete(self) -> None:
        """Ends the sample if its grammar or its length is used up. While the grammar is at work in
        the background, that is left to a later call.
        """
        self.awaits_guide = self.guide is not None and self.guide.is_busy
        if self.awaits_guide:
            return
        if self.guide and self.guide.is_finished:
            if fault := self.guide.fault:
                self.fail(ParameterError(fault, "structured_outputs"))
            self.finish("stop")
        elif len(self.token_ids) >= self.max_tokens:
            self.finish("length")

    def count_draft(self, drafted: int, accepted: int) -> None:
        so_far = self._draft_counts or SpecDecodeMetrics()
        self._draft_counts = SpecDecodeMetrics(
            so_far.num_drafts + 1,
            so_far.num_draft_tokens + drafted,
            so_far.num_accepted_tokens + accepted,
        )

    def finish(self, reason: str, stop_reason: int | str | None = None) -> None:
        """Ends the sample, unless it has ended already."""
        if self.guide:
            self.guide.cancel()
        if self.finish_reason is None and self._detokenizer:
            if self.guide:
                self.guide.settle()
            self._add_text(self._detokenizer.flush())
        if self.finish_reason is None:
            self.finish_reason, self._stop_reason = reason, stop_reason

    def fail(self, error: ValueError) -> None:
        self.finish("error", str(error))
        if self.finish_reason == "error":
            self.error = error

    @property
    def _answer_begin(self) -> int | None:
        """Returns where in the text stop strings begin to apply, which is after any reasoning."""
        return self.guide.answer_begin if self.guide else 0

    def _add_text(self, piece: str, token: int | None = None) -> None:
        self.text += piece
        if not (matcher := self._stop_matcher):
            return
        reader, params = self._detokenizer, self._params
        name = reader.skipped_name(token) if reader and token is not None else None
        if self.guide and name in (params.stop or ()) and len(self.token_ids) > params.min_tokens:
            self.guide.settle()  # An answer may be empty.
        if (begin := self._answer_begin) is not None:
            self._stop_at(matcher.add(self.text[begin + matcher.length :]), begin)
            if name:
                self._stop_at(matcher.skip(name), begin)

    def _stop_at(self, stop: Stop | None, answer_begin: int) -> None:
        if stop and len(self.token_ids) > self._params.min_tokens:
            kept = stop.string if self._params.include_stop_str_in_output else ""
            end = answer_begin + stop.begin
            self.text = self.text[:end] + kept
            self._markers = [
                (first, min(last, end)) for first, last in self._markers if first < end
            ]
            self.finish_reason, self._stop_reason = "stop", stop.string

    def take(self) -> CompletionOutput:
        """Returns what is new since the last call, less text that may yet become a stop string."""
        end = len(self.text)
        if self._stop_matcher and self.finish_reason is None:
            if (begin := self._answer_begin) is not None:
                end = begin + self._stop_matcher.safe_length
            elif self.guide:
                end = self.guide.settled_length
        has_logprobs = self._params.logprobs is not None
        output = CompletionOutput(
            index=self.index,
            text=self._without_markers(self._taken_text, end),
            token_ids=self.token_ids[self._taken_tokens :],
            cumulative_logprob=self._cumulative_logprob if has_logprobs else None,
            logprobs=self._logprobs[self._taken_tokens :] if has_logprobs else None,
            finish_reason=self.finish_reason,
            stop_reason=self._stop_reason,
            spec_decode_metrics=self._draft_counts,
            num_reasoning_tokens=self.guide.num_reasoning_tokens if self.guide else 0,
            _raw_text=self.text[self._taken_text : end],
            _error=self.error,
        )
        if self._hidden_states:
            output._hidden_states, self._hidden_states = self._hidden_states, []
        if self._drafted:
            taken = self._taken_text
            output._drafted = [(max(a - taken, 0), b - taken) for a, b in self._drafted if a < end]
            self._drafted = [(a, b) for a, b in self._drafted if b > end]
        self._taken_tokens, self._taken_text = len(self.token_ids), end
        return output

    def _without_markers(self, begin: int, end: int) -> str:
        pieces = []
        for first, last in self._markers:
            pieces.append(self.text[begin : min(first, end)])
            begin = max(begin, last)
        self._markers = [each for each in self._markers if each[1] > end]
        return "".join(pieces) + self.text[begin:end]
