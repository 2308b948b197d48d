"""Prints a request's output as it streams, and its figures afterwards."""

import sys
from collections import defaultdict
from collections.abc import Generator, Iterable, Mapping
from contextlib import closing

from forerun.chat.calls import Kind
from forerun.chat.turn import Stage, Turn
from forerun.cli.terminal import escaped
from forerun.outputs import CompletionOutput, Logprob, RequestOutput
from forerun.sampling.params import SamplingParams

GREEN, DIM, PLAIN = "\x1b[32m", "\x1b[2m", "\x1b[0m"


class Reply:
    """Prints a request's samples: the first as it comes, and any others whole after it."""

    def __init__(self, params: SamplingParams, show_drafts: bool | None = False) -> None:
        self._params, self._show_drafts = params, show_drafts
        self._shown: defaultdict[int, str] = defaultdict(str)  # as printed: escaped, and coloured
        self._scored: defaultdict[int, list[Mapping[int, Logprob]]] = defaultdict(list)
        self._last: RequestOutput | None = None

    def show(self, stream: Generator[RequestOutput, None, None]) -> None:
        with closing(stream):
            for self._last in stream:
                for output in self._last.outputs:
                    self._scored[output.index] += output.logprobs or ()
                    piece = self._printed(output)
                    self._shown[output.index] += piece
                    if output.index == 0:
                        print(piece, end="", flush=True)
        print(flush=True)
        for index in range(1, self._params.n):
            print(f"\n--- sample {index + 1} ---\n{self._shown[index]}", flush=True)

    def _printed(self, output: CompletionOutput) -> str:
        if not self._params.detokenize:
            return "".join(f"{token} " for token in output.token_ids)
        if self._show_drafts:
            return _printable(output._raw_text, output._drafted)
        return escaped(output.text, sys.stdout)

    def report(self) -> None:
        """Prints any logprobs and the request's figures, or raises if it failed."""
        result = self._last
        assert result is not None
        for output in result.outputs:
            if output.finish_reason == "error":
                raise ValueError(output.stop_reason)
        if result.prompt_logprobs:
            _print_logprobs("prompt", filter(None, result.prompt_logprobs))
        if self._params.logprobs is not None:
            for index, positions in self._scored.items():
                _print_logprobs(f"sample {index + 1}", positions)
        print(_figures(result), file=sys.stderr)


class ChatReply(Reply):
    """Prints one sample of a chat. On a terminal its reasoning is dim, and has no markers."""

    def __init__(self, params: SamplingParams, show_drafts: bool | None, turn: Turn) -> None:
        super().__init__(params, show_drafts)
        self._turn = turn

    def _printed(self, output: CompletionOutput) -> str:
        pieces = []
        for stage, block, text in self._turn.feed(output._raw_text, output.finish_reason):
            if stage is Stage.BEGIN and block.index:
                pieces.append("\n\n")
            elif text:
                shown = escaped(text, sys.stdout)
                pieces.append(DIM + shown + PLAIN if block.kind is Kind.REASONING else shown)
        if self._show_drafts or not sys.stdout.isatty():
            return _printable(output._raw_text, output._drafted if self._show_drafts else [])
        return "".join(pieces)


def _printable(text: str, drafted: list[tuple[int, int]]) -> str:
    """Escapes the text for standard output, and colours its drafted ranges."""
    pieces, done = [], 0
    for begin, end in drafted:
        if draft := text[begin:end]:
            pieces += [escaped(text[done:begin], sys.stdout), GREEN]
            pieces += [escaped(draft, sys.stdout), PLAIN]
            done = end
    pieces.append(escaped(text[done:], sys.stdout))
    shown = "".join(pieces)
    return shown.replace(PLAIN + GREEN, "") if drafted else shown


def _print_logprobs(title: str, positions: Iterable[Mapping[int, Logprob]]) -> None:
    print(f"\nlogprobs of the {title}:" if title == "prompt" else f"\nlogprobs of {title}:")
    for entries in positions:  # The position's own token comes first.
        cells = (
            f"{token if entry.decoded_token is None else entry.decoded_token!r} {entry.logprob:.3f}"
            for token, entry in entries.items()
        )
        print("  " + "  ".join(f"{cell:<24}" for cell in cells).rstrip())


def _figures(result: RequestOutput) -> str:
    metrics = result.metrics
    cached = f" ({result.num_cached_tokens} cached)" if result.num_cached_tokens else ""
    parts = [
        f"prompt {len(result.prompt_token_ids)} tokens{cached}",
        f"output {metrics.num_generation_tokens} tokens",
        f"first token {1e3 * metrics.first_token_latency:.0f} ms",
    ]
    later_tokens = metrics.num_generation_tokens - len(result.outputs)
    if later_tokens > 0:
        seconds = (metrics.last_token_ts - metrics.first_token_ts) / later_tokens
        parts += [f"{1e3 * seconds:.1f} ms/token", f"{1 / seconds:.1f} tokens/s"]
    if counts := [each.spec_decode_metrics for each in result.outputs if each.spec_decode_metrics]:
        drafted = sum(each.num_draft_tokens for each in counts)
        accepted = sum(each.num_accepted_tokens for each in counts)
        parts.append(f"drafted {drafted}, accepted {accepted}")
    return "[" + " | ".join(parts) + "]"
