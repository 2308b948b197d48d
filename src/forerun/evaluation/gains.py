"""Measures what speculation gains over plain decoding, on the same prompts in the same run."""

from collections import defaultdict
from collections.abc import Sequence
from functools import reduce
from itertools import product
from typing import NamedTuple

from tqdm import tqdm

from forerun.engine import BlockingClient, Engine, Prompt, joined
from forerun.evaluation.prompts import Sample, tokenized
from forerun.outputs import RequestOutput
from forerun.sampling.params import SamplingParams

TOTAL = "all"


class _Pair(NamedTuple):
    """Holds the figures of one prompt, decoded both ways. The first token is the prefill's, and
    counts only in the whole request's time.
    """

    tokens: int
    drafted: int
    accepted: int
    steps: int
    plain_seconds: float
    seconds: float
    plain_request_seconds: float
    request_seconds: float


class Gain(NamedTuple):
    """Sums up what speculation gained on a set of prompts."""

    prompts: int
    tokens_per_step: float
    acceptance: float
    plain_tokens_per_second: float
    speed_up: float  # of the total time
    least: float  # of any one prompt and round
    most: float
    request_speed_up: float  # These three are of the time from the request to its last token.
    request_least: float
    request_most: float

    @classmethod
    def of(cls, pairs: Sequence[_Pair], rounds: int) -> "Gain":
        total = _Pair._make(map(sum, zip(*pairs, strict=True)))
        ratios = [pair.plain_seconds / pair.seconds for pair in pairs]
        whole = [pair.plain_request_seconds / pair.request_seconds for pair in pairs]
        return cls(
            len(pairs) // rounds,
            total.tokens / total.steps,
            total.accepted / max(1, total.drafted),
            total.tokens / total.plain_seconds,
            total.plain_seconds / total.seconds,
            min(ratios),
            max(ratios),
            total.plain_request_seconds / total.request_seconds,
            min(whole),
            max(whole),
        )


def measure(
    engine: Engine, samples: Sequence[Sample], params: SamplingParams, rounds: int
) -> dict[str, Gain]:
    """Returns the gains by category, and then in total.

    Caches and proposers forget everything before each request, so none has seen its prompt or its
    answer.
    """
    if not engine.speculates:
        raise ValueError("--prompts measures speculation, so its method cannot be none")
    clients = {True: BlockingClient(engine), False: BlockingClient(engine.without_speculation())}
    prompts = [tokenized(engine, sample) for sample in samples]
    for prompt in prompts:
        engine.inputs.room_after(prompt)

    def decode(prompt: Prompt, client: BlockingClient) -> tuple[RequestOutput, int]:
        engine.reset_prefix_cache()
        request = client.engine.inputs.request(prompt, params, is_streamed=True)
        pieces = [update.output for (update,) in client.stream([request])]  # one for each step
        return reduce(joined, pieces), len(pieces) - 1

    decode(prompts[0], clients[False])  # Or the first timed request would read the weights in.
    pairs: defaultdict[str, list[_Pair]] = defaultdict(list)
    work = list(product(range(rounds), range(len(samples))))
    for round_number, index in tqdm(work, "Measuring", unit="prompt", delay=1):
        order = (False, True) if (round_number + index) % 2 else (True, False)
        runs = {speculates: decode(prompts[index], clients[speculates]) for speculates in order}
        (plain, _), (result, steps) = runs[False], runs[True]
        output = result.outputs[0]
        if output.token_ids != plain.outputs[0].token_ids:
            raise RuntimeError(f"speculation changed the answer to prompt {index + 1}")
        if steps and (counts := output.spec_decode_metrics):
            drafts = counts.num_draft_tokens, counts.num_accepted_tokens
            both = plain.metrics, result.metrics
            decoding = [each.last_token_ts - each.first_token_ts for each in both]
            whole = [each.last_token_ts - each.queued_ts for each in both]
            pair = _Pair._make([len(output.token_ids) - 1, *drafts, steps, *decoding, *whole])
            pairs[samples[index].category].append(pair)
    if not pairs:
        raise ValueError("no answer has more than one token, so there is no decoding to measure")
    everything = [pair for each in pairs.values() for pair in each]
    if len(pairs) > 1 and TOTAL in pairs:
        pairs["uncategorized"] = pairs.pop(TOTAL)
    return {name: Gain.of(each, rounds) for name, each in (pairs | {TOTAL: everything}).items()}
