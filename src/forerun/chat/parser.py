"""Splits an answer into reasoning, content and tool calls, the same however its text arrives."""

from collections.abc import Sequence
from re import escape

from forerun.chat.calls import CallReader, Delta, Kind, Tools
from forerun.chat.scanner import MalformedError, Reading, Scanner
from forerun.models.answers import AnswerFormat, CallRegion


def _any_of(*patterns: str) -> str:
    return "|".join(f"(?:{pattern})" for pattern in patterns) or "(?!)"


class AnswerParser:
    """Parses one sample's text. Space around reasoning and calls is dropped, and no other."""

    def __init__(
        self,
        format: AnswerFormat,
        tools: Tools,
        is_reasoning: bool = False,
        may_reason: bool = True,
        is_verbatim: bool = False,
    ) -> None:
        """Prepares to read an answer. `is_reasoning` says that the prompt has opened the reasoning,
        and `is_verbatim` that a grammar writes the content, so that nothing in it is a marker.
        """
        self._format, self._tools, self._is_verbatim = format, tools, is_verbatim
        self._regions = format.regions if tools else ()
        self._marked = [region for region in self._regions if not region.only_first]
        self._scanner, self._deltas, self._is_cut = Scanner(), list[Delta](), False
        self._space = ""  # It is held back until the text goes on.
        self._skips_space = self._has_called = False
        self._reading = self._answer(is_reasoning, may_reason)

    def feed(self, text: str, finish_reason: str | None = None) -> list[Delta]:
        """Takes more text, and returns what it settles."""
        self._scanner.add(text, finish_reason is not None)
        self._is_cut = finish_reason != "stop"
        next(self._reading, None)
        deltas, self._deltas = self._deltas, []
        return deltas

    def _answer(self, is_reasoning: bool, may_reason: bool) -> Reading[None]:
        scanner, hidden = self._scanner, _any_of(*self._format.hidden)
        opener = rf"\s*{escape(self._format.reasoning.open)}" if may_reason else "(?!)"
        while True:
            if is_reasoning or (yield from scanner.match(opener)):
                yield from self._reasoning()
                is_reasoning = False
            elif not (yield from scanner.match(rf"\s*(?:{hidden})")):
                break
        # A grammar's JSON is taken for a call only where calls have no marker.
        is_bare = self._format.syntaxes[0].is_bare
        yield from self._calls(self._marked if self._is_verbatim and not is_bare else self._regions)
        marks = [*(region.open for region in self._marked), *self._format.hidden]
        if self._format.reasoning.resume:  # Such a model may reason again after some content.
            marks.append(escape(self._format.reasoning.open))
        mark = _any_of(*([] if self._is_verbatim else marks))
        while (yield from scanner.until(mark, self._content)):
            if not (yield from self._calls(self._marked)) and not (
                yield from scanner.match(hidden)
            ):
                yield from scanner.expect(escape(self._format.reasoning.open))
                yield from self._reasoning()
        if not self._has_called:
            self._emit(Delta(Kind.CONTENT, self._space))

    def _reasoning(self) -> Reading[None]:
        scanner, close = self._scanner, escape(self._format.reasoning.close)
        mark = _any_of(close, *(region.open for region in self._marked))
        self._space, self._skips_space = "", True
        while (yield from scanner.until(mark, self._thought)):
            if (yield from scanner.match(close)) or (yield from self._final_calls()):
                self._space = ""
                break
            self._thought((yield from scanner.expect("."))[0])
        self._emit(Delta(Kind.REASONING, self._space))
        self._space, self._skips_space = "", True

    def _final_calls(self) -> Reading[bool]:
        """Reads calls inside the reasoning. They count only if the model ends its turn on them."""
        scanner, deltas = self._scanner, list[Delta]()
        begin = scanner.mark()
        try:
            while region := (yield from self._next_region(self._marked)):
                yield from CallReader(scanner, self._tools, deltas.append).read(region)
            yield from scanner.expect(r"\Z")
        except MalformedError:
            deltas = []
        if not deltas or self._is_cut:
            scanner.rewind(begin)
            return False
        for delta in deltas:
            self._emit(delta)
        return True

    def _next_region(self, regions: Sequence[CallRegion]) -> Reading[CallRegion | None]:
        for region in regions:
            if (yield from self._scanner.match(rf"(?=\s*(?:{region.open}))")):
                return region
        return None

    def _calls(self, regions: Sequence[CallRegion]) -> Reading[bool]:
        """Reads the next region, and says whether there is one. What is no call is content."""
        if not (region := (yield from self._next_region(regions))):
            return False
        unclaimed, is_open = self._scanner.mark(), False

        def emit(delta: Delta) -> None:
            nonlocal unclaimed, is_open
            is_open = delta.kind is not Kind.CALL_END
            if not is_open:
                unclaimed, self._space, self._has_called = self._scanner.mark(), "", True
            self._emit(delta)

        try:
            yield from CallReader(self._scanner, self._tools, emit).read(region)
        except MalformedError:
            if is_open:
                self._emit(Delta(Kind.CALL_FAILED))
            self._content(self._scanner.since(unclaimed))
        return True

    def _thought(self, text: str) -> None:
        self._trimmed(Kind.REASONING, text)

    def _content(self, text: str) -> None:
        self._trimmed(Kind.CONTENT, text)
        if not self._tools:  # No call can follow, so the space is content.
            self._emit(Delta(Kind.CONTENT, self._space))
            self._space = ""

    def _trimmed(self, kind: Kind, text: str) -> None:
        text = text.lstrip() if self._skips_space else text
        if words := text.rstrip():
            self._emit(Delta(kind, self._space + words))
            self._space, self._skips_space = "", False
        self._space += text[len(words) :]

    def _emit(self, delta: Delta) -> None:
        if delta.text or delta.kind in (Kind.CALL_END, Kind.CALL_FAILED):
            self._deltas.append(delta)
