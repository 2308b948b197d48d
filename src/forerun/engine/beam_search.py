"""Runs beam search as one-token requests to the engine. Beams share pages through its cache."""

from dataclasses import dataclass, replace

from tqdm import trange

from forerun.engine.blocking import BlockingClient
from forerun.engine.inputs import InputProcessor
from forerun.engine.request import Prompt
from forerun.outputs import BeamSearchOutput, BeamSearchSequence, RequestOutput
from forerun.sampling.params import BeamSearchParams, SamplingParams


@dataclass
class _Beam:
    tokens: list[int]
    logprob: float
    ended: bool = False  # with an EOS token


class _Search:
    def __init__(self, prompt: Prompt, params: BeamSearchParams, inputs: InputProcessor) -> None:
        self._params, self.prompt = params, prompt
        self._eos_tokens = frozenset() if params.ignore_eos else inputs.eos_tokens
        self._bans = inputs.bans
        self.steps_left = min(params.max_tokens, inputs.room_after(prompt))
        self.beams = [_Beam(prompt.tokens, 0.0)]
        self._ended: list[_Beam] = []
        self._least_length = len(prompt.tokens) + params.min_tokens

    @property
    def _may_end(self) -> bool:
        return len(self.beams[0].tokens) >= self._least_length

    def _ruled_out(self, beam: _Beam) -> set[int]:
        banned = self._bans.after(beam.tokens, len(beam.tokens) - len(self.prompt.tokens))
        return {*banned, *(() if self._may_end else self._eos_tokens)}

    def next_tokens(self, beam: _Beam) -> SamplingParams:
        """Asks for a beam's likeliest next tokens, with spares for those that are ruled out."""
        count = 2 * self._params.beam_width + len(self._ruled_out(beam))
        return SamplingParams(temperature=0, max_tokens=1, logprobs=count, detokenize=False)

    def extend(self, results: list[RequestOutput]) -> None:
        """Extends the beams by their likeliest next tokens, in `results`, and keeps the best."""
        candidates = []
        for beam, result in zip(self.beams, results, strict=True):
            output = result.outputs[0]
            if not output.logprobs:
                raise ValueError(f"beam search failed: {output.stop_reason}")
            ruled_out = self._ruled_out(beam)
            for token, entry in output.logprobs[0].items():
                if token not in ruled_out:
                    tokens, logprob = [*beam.tokens, token], beam.logprob + entry.logprob
                    candidates.append(_Beam(tokens, logprob, token in self._eos_tokens))
        self.beams = self._best([beam for beam in candidates if not beam.ended])
        self._ended = self._best(self._ended + [beam for beam in candidates if beam.ended])
        self.steps_left = self.steps_left - 1 if self._can_improve() else 0

    def results(self) -> list[_Beam]:
        return self._best(self._ended + self.beams)

    def _score(self, logprob: float, length: int) -> float:
        return float(logprob / length**self._params.length_penalty)

    def _ranking(self, beam: _Beam) -> float:
        return self._score(beam.logprob, len(beam.tokens) - beam.ended)

    def _best(self, beams: list[_Beam]) -> list[_Beam]:
        return sorted(beams, key=self._ranking, reverse=True)[: self._params.beam_width]

    def _can_improve(self) -> bool:
        """Says whether a running beam can still beat an ended one.

        A logprob only falls, so a beam's score is bounded by that at its extreme lengths.
        """
        if not self.beams or len(self._ended) < self._params.beam_width:
            return bool(self.beams)
        leader = self.beams[0]
        lengths = len(leader.tokens), len(leader.tokens) + self.steps_left
        bound = max(self._score(leader.logprob, length) for length in lengths)
        return bound > self._ranking(self._ended[-1])


def search_beams(
    client: BlockingClient, prompts: list[Prompt], params: BeamSearchParams, progress: bool
) -> list[BeamSearchOutput]:
    engine, inputs, caller = client.engine, client.engine.inputs, object()
    params = replace(params)  # Checks fields that were set after it was made.
    searches = [_Search(prompt, params, inputs) for prompt in prompts]
    # Only one batch of searches runs at once: the tails of more would push each other out of the
    # cache.
    together = max(1, engine.config.max_num_seqs // params.beam_width)
    for first in trange(0, len(searches), together, desc="Searching", disable=not progress):
        while active := [
            search for search in searches[first : first + together] if search.steps_left
        ]:
            requests = [
                inputs.request(
                    search.prompt._replace(text=None, tokens=beam.tokens),
                    search.next_tokens(beam),
                    caller,
                    is_beam=True,
                )
                for search in active
                for beam in search.beams
            ]
            results = iter(client.run(requests))
            for search in active:
                search.extend([next(results) for _ in search.beams])

    def sequence(beam: _Beam) -> BeamSearchSequence:
        hides_eos = beam.ended and not params.include_stop_str_in_output
        text = engine.tokenizer.decode(beam.tokens[:-1] if hides_eos else beam.tokens)
        reason = "stop" if beam.ended else "length"
        return BeamSearchSequence(beam.tokens, text, beam.logprob, reason)

    return [BeamSearchOutput([sequence(beam) for beam in search.results()]) for search in searches]
