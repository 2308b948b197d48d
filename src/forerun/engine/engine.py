"""Defines the engine's loop: schedule, draft, run one step, pick tokens, commit them."""

import time
from collections import Counter, deque
from collections.abc import Hashable, Iterable

from forerun.backends.backend import Backend
from forerun.backends.step import MultiStep
from forerun.chat.conversation import Conversation
from forerun.engine import multi_step, step_inputs
from forerun.engine.adapters import Adapters
from forerun.engine.chat_inputs import ChatInputs
from forerun.engine.completion import Completion
from forerun.engine.decoding import TokenCommitter
from forerun.engine.image_encoding import ImageEncoder
from forerun.engine.images import ImageInputs
from forerun.engine.inputs import CheckedParams, InputProcessor
from forerun.engine.layer_states import StateRequest
from forerun.engine.pooling_inputs import PoolingInputs
from forerun.engine.request import Request, Update
from forerun.engine.scheduler import Batch, Scheduler
from forerun.engine.sequence import Sequence
from forerun.engine.speculating import Speculation
from forerun.errors import EngineError
from forerun.graph.graph import LOGITS
from forerun.graph.lora import Adapter
from forerun.runner.layer_states import StateReader
from forerun.runner.runner import Runner
from forerun.speculation.protocol import Verdict
from forerun.text.infill import Infill
from forerun.text.spelling import Speller
from forerun.text.tokenizer import Tokenizer

PAUSE_SECONDS = 0.001  # of a step in which all sequences wait for work in the background
TOTALS = (
    "prompt_tokens", "generation_tokens", "prefix_cache_hits", "steps", "spec_decode_num_drafts",
    "spec_decode_num_draft_tokens", "spec_decode_num_accepted_tokens",
)  # fmt: skip


class Engine:
    """Advances requests one step at a time, and reports what is new.

    Any thread may make requests, add them, abort them, and read the facts and the metrics. Only
    one at a time may call the other methods, which the two clients see to.
    """

    def __init__(
        self,
        runner: Runner,
        tokenizer: Tokenizer,
        adapters: Adapters,
        images: ImageInputs,
        speculation: Speculation | None = None,
        reader: StateReader | None = None,
    ) -> None:
        self.runner = runner  # Only measuring and training may reach for it.
        self.placement, self.model, self.config = runner.placement, runner.model, runner.config
        self.is_closed = False
        self.tokenizer, self.speller = tokenizer, Speller(tokenizer)
        self.max_model_len, self.speculates = runner.max_model_len, speculation is not None
        self.inputs = InputProcessor(runner, tokenizer, adapters, images, self.speculates)
        splits = self.config.split_special_tokens
        self.chat_inputs = ChatInputs(self.inputs, tokenizer, splits, self.model.modelfile)
        self.infill = Infill(tokenizer, splits)
        self.pooling_inputs = PoolingInputs(runner, tokenizer, self.inputs)
        self._speculation, self._reader = speculation, speculation.reader if speculation else reader
        self._scheduler = Scheduler(runner.config.max_num_seqs, runner.max_rows)
        self._image_encoder = ImageEncoder(images.encoder, images.rows) if images.encoder else None
        self._step_seconds = 0.0  # of the last step, which is what images may take before the next
        self._counts: Counter[str] = Counter()
        self._committer = TokenCommitter(self.speller, self._counts, runner.backend)
        self._arrived: deque[list[Request]] = deque()
        self._aborted: deque[Request] = deque()
        self._advanced: dict[Request, dict[Completion, None]] = {}  # since the last updates

    @property
    def backends(self) -> list[Backend]:
        """Returns the model's backend, and those of any models that draft for it."""
        return [self.runner.backend, *(self._speculation.backends if self._speculation else ())]

    @property
    def has_work(self) -> bool:
        scheduler = self._scheduler
        return bool(scheduler.running or scheduler.waiting or self._arrived or self._aborted)

    def request(
        self,
        given: object,
        checked: CheckedParams,
        caller: Hashable = None,
        request_id: str | None = None,
        *,
        adapter: Adapter | None = None,
        is_streamed: bool = False,
    ) -> Request:
        """Makes a request of a Conversation, or of a prompt in any form that `LLM` takes."""
        common = checked, caller, request_id
        if isinstance(given, Conversation):
            chats = self.chat_inputs
            return chats.request(given, *common, adapter=adapter, is_streamed=is_streamed)
        prompt = self.inputs.prompt(given)._replace(adapter=adapter)
        return self.inputs.request(prompt, *common, is_streamed=is_streamed)

    def add_requests(self, requests: Iterable[Request]) -> None:
        """Queues requests, which join the batch from the next step on."""
        if self.is_closed:
            raise EngineError("the engine is closed")
        self._arrived.append(list(requests))

    def abort(self, requests: Iterable[Request]) -> None:
        """Has the next `step` or `flush` end these requests, if they are unfinished."""
        self._aborted.extend([request for request in requests if request.num_unfinished])

    def step(self) -> list[Update]:
        """Runs the model once, and returns an update for each request that has news."""
        if self._arrived or self._aborted:
            self._take_orders()
        copies = self._scheduler.choose_sequences()
        try:
            if rows := self._scheduler.share_rows(self._prepare()):
                self._run(Batch(rows, copies))
        except BaseException:
            self._scheduler.drop_finished()
            for sequence in self._scheduler.running[::-1]:  # Pages may be half written.
                self._scheduler.preempt(sequence)
            raise
        encoder = self._image_encoder
        if rows:
            self._counts["steps"] += 1
        elif self._scheduler.running and not (encoder and encoder.is_encoding):
            time.sleep(PAUSE_SECONDS)
        return self._updates()

    def flush(self) -> list[Update]:
        """Ends the aborted requests and frees their memory, without running the model."""
        self._take_orders()
        return self._updates()

    def reset_prefix_cache(self) -> None:
        self.runner.forget_prefixes()
        self.inputs.images.forget()
        if self._speculation:  # The proposers forget all that ended sequences have taught them.
            self._speculation.coordinator.reset()

    def check(self) -> None:
        """Raises if the engine can no longer run, as when one of its ranks has died."""
        self.runner.backend.check()

    def close(self) -> None:
        """Gives back all memory, threads and files, once pending prefixes are on disk."""
        if not self.is_closed:
            self.is_closed = True
            if self._speculation:
                self._speculation.close()
            self._speculation = self._reader = self._image_encoder = None
            self.inputs.images.close()
            self.inputs.adapters.close()
            self.runner.close()

    def without_speculation(self, reader: StateReader | None = None) -> "Engine":
        """Returns an engine on the same weights and cache, for use while this one is idle."""
        adapters, images = self.inputs.adapters, self.inputs.images
        return Engine(self.runner, self.tokenizer, adapters, images, None, reader)

    def metrics(self) -> dict[str, float]:
        arrived = sum(map(len, list(self._arrived)))
        return {name: self._counts[name] for name in TOTALS} | {
            "num_preemptions": self._scheduler.num_preemptions,
            "num_requests_running": len(self._scheduler.running),
            "num_requests_waiting": len(self._scheduler.waiting) + arrived,
            "kv_cache_usage_perc": self.runner.cache_usage,
            "device_memory_bytes": sum(each.device_bytes for each in self.backends),
        }

    def _take_orders(self) -> None:
        # Another thread may add a request and abort it meanwhile, so the aborts are counted first.
        aborted = [self._aborted.popleft() for _ in range(len(self._aborted))]
        while self._arrived:
            for request in self._arrived.popleft():
                self._scheduler.waiting.extend(self._sequences(request))
        for request in aborted:
            for completion in request.completions:
                if not completion.finish_reason:
                    completion.finish("abort")
                    self._note(request, completion)
        if aborted:
            self._drop_finished()

    def _drop_finished(self) -> None:
        self._scheduler.drop_finished()
        if self._speculation:
            self._speculation.release_finished()

    def _prepare(self) -> dict[Sequence, int]:
        """Works on the images and masks that the running sequences need. For each sequence that
        must wait for one, it returns the first position that cannot run yet.
        """
        running, limits, ended = self._scheduler.running, dict[Sequence, int](), []
        if self._image_encoder:
            limits = self._image_encoder.advance(running, self._step_seconds)
        self._step_seconds = 0
        for sequence in running:
            completion = sequence.completion
            if completion.awaits_guide:
                completion.end_if_complete()
            if completion.finish_reason:
                ended.append(sequence)
            elif completion.awaits_guide or (completion.guide and not completion.guide.prepare()):
                limits.setdefault(sequence, len(sequence.tokens) - 1)
        for sequence in ended:
            limits.pop(sequence, None)
            self._note(sequence.request, sequence.completion)
        if ended:
            self._drop_finished()
        return limits

    def _sequences(self, request: Request) -> Iterable[Sequence]:
        needs_state = bool(self._speculation and self._speculation.needs_hidden_states)
        prompt, marks = request.prompt, [mark for mark, _ in request.prompt.images]
        for completion in request.completions:
            memory = self.runner.new_memory(prompt.salt, request.is_beam, prompt.adapter, marks)
            limit = self.runner.short_rope_limit
            yield Sequence(request, completion, memory, limit, needs_state, self.runner.backend)

    def _run(self, batch: Batch) -> None:
        backend, speculation = self.runner.backend, self._speculation
        multi = self._multi_step(batch) if backend.runs_multi_step else None
        drafts = speculation.drafts(batch.rows) if speculation and not multi else {}
        step = step_inputs.step_for(batch, drafts, multi, backend.kept_rows)
        if self.model.graph.is_encoder:
            step = step_inputs.with_encoder_inputs(step, batch)
        elif (encoder := self._image_encoder) and step_inputs.needs_images(batch, encoder):
            step = step_inputs.with_image_inputs(step, batch, encoder)
        if states := self._reader and StateRequest.of(self._reader, batch):
            step = states.added_to(step)
        if drafts or (speculation and not speculation.coordinator.controller.costs.is_known):
            backend.prepare(sum([len(span.tokens) for span in step.spans]))
        clock = speculation.coordinator.clock if speculation else time.perf_counter
        began = clock()
        adapters = [each for row in batch.rows if (each := row.request.prompt.adapter)]
        result = self.runner.run_adapted(step, adapters) if adapters else backend.run(step)
        seconds, verdicts, ended = clock() - began, {}, []
        self._step_seconds = seconds
        by_span = zip(batch.rows, step.spans, result.iterations(step), strict=True)
        for sequence, span, iterations in by_span:
            completion, length = sequence.completion, len(sequence.tokens)
            logits = result.outputs.get(LOGITS) if span.picks is None else None
            for iteration in iterations:
                accepted = self._committer.commit(sequence, iteration, result.outputs, logits)
                if draft := drafts.get(sequence):
                    verdicts[sequence] = Verdict(draft, accepted, iteration.argmax_ids)
                if completion.finish_reason:
                    ended.append(sequence)
                    break
            if completion.finish_reason or len(sequence.tokens) > length:
                self._note(sequence.request, completion)
        if states:
            states.deliver(step, result)
        for sequence in ended:
            self._scheduler.retire(sequence)
        if speculation and multi:
            speculation.catch_up()
        elif speculation:
            speculation.settle(verdicts, seconds)

    def _multi_step(self, batch: Batch) -> MultiStep | None:
        speculation, encoder = self._speculation, self._image_encoder
        lookup = speculation.lookup if speculation and self.runner.backend.looks_up else None
        if (speculation and not lookup) or self._reader:
            return None
        if not all(map(multi_step.is_plain_decoding, batch.rows)):
            return None
        if encoder and step_inputs.needs_images(batch, encoder):
            return None
        return multi_step.reserve(batch.rows, lookup, self.runner.max_rows)

    def _note(self, request: Request, completion: Completion) -> None:
        """Records that a sample has new tokens, or has just ended."""
        request.num_unfinished -= completion.finish_reason is not None
        if request.is_streamed:
            self._advanced.setdefault(request, {})[completion] = None
        elif not request.num_unfinished:
            self._advanced[request] = dict.fromkeys(request.completions)

    def _updates(self) -> list[Update]:
        if self._image_encoder and not self._scheduler.running:
            self._image_encoder.advance((), 0)  # It lets go of the last requests' images.
        advanced, self._advanced = self._advanced, {}
        return [Update(request, request.take(each)) for request, each in advanced.items()]
