"""Holds updates until their reader comes, and joins them into the forms that readers want."""

from collections.abc import Collection
from dataclasses import replace

from forerun.engine.request import Request, Update
from forerun.outputs import CompletionOutput, Logprob, RequestOutput


def _joined_sample(earlier: CompletionOutput, later: CompletionOutput) -> CompletionOutput:
    shift = len(earlier._raw_text)
    return replace(
        later,
        text=earlier.text + later.text,
        _raw_text=earlier._raw_text + later._raw_text,
        token_ids=earlier.token_ids + later.token_ids,
        logprobs=None if later.logprobs is None else (earlier.logprobs or []) + later.logprobs,
        _drafted=earlier._drafted + [(begin + shift, end + shift) for begin, end in later._drafted],
        _hidden_states=earlier._hidden_states + later._hidden_states,
    )


def joined(earlier: RequestOutput, later: RequestOutput) -> RequestOutput:
    """Returns one output with all that is in two, and leaves those as they are."""
    samples = {each.index: each for each in earlier.outputs}
    for each in later.outputs:
        known = samples.get(each.index)
        samples[each.index] = _joined_sample(known, each) if known else each
    return replace(later, outputs=[samples[index] for index in sorted(samples)])


class Mailbox:
    """Holds a caller's unread updates, joined into one for each request however slow the reader."""

    def __init__(self, requests: Collection[Request]) -> None:
        self._unread: dict[Request, RequestOutput] = {}
        self.num_unfinished = len(requests)

    def put(self, update: Update) -> None:
        request, output = update
        earlier = self._unread.get(request)
        self._unread[request] = joined(earlier, output) if earlier else output
        self.num_unfinished -= output.finished

    def take(self) -> list[Update]:
        unread, self._unread = self._unread, {}
        return [Update(*each) for each in unread.items()]


class AllSamples:
    """Gives each piece of a stream an output for every sample, empty for those that rested."""

    def __init__(self, request: Request) -> None:
        self._resting = [completion.take() for completion in request.completions]

    def filled(self, piece: RequestOutput) -> RequestOutput:
        if len(self._resting) > 1:
            advanced, piece.outputs = piece.outputs, self._resting.copy()
            for each in advanced:
                piece.outputs[each.index] = each
                logprobs: list[dict[int, Logprob]] | None = None if each.logprobs is None else []
                rest = replace(each, text="", token_ids=[], logprobs=logprobs, _raw_text="")
                self._resting[each.index] = replace(rest, _drafted=[], _hidden_states=[])
        return piece
