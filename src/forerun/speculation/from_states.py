"""Drafts from the target's inner states: in a chain (MTP, EAGLE-3), or a block at once (DFlash)."""

from collections.abc import Sequence

from forerun.backends.step import Span
from forerun.graph.graph import HIDDEN_STATE, LOGITS, Graph
from forerun.models.drafters.parts import CONFIDENCE
from forerun.runner.runner import Runner
from forerun.speculation.drafters.cache import DrafterCache
from forerun.speculation.drafters.runner import DrafterRunner, Result, Work
from forerun.speculation.picking import GrowingDraft, Picker
from forerun.speculation.protocol import Context, Draft, Proposer

MOST_LISTED = 2048  # of a prompt's last tokens, which join the shortlist
ActiveDrafts = list[tuple[GrowingDraft, Result]]  # those that have not ended, with their blocks


class StateProposer(Proposer):
    """Drafts for the sequences whose states its `cache` has read."""

    def __init__(self, runner: DrafterRunner, target: Runner, is_adaptive: bool) -> None:
        self.runner, self.cache = runner, DrafterCache(runner, target, is_adaptive)
        self._picker = Picker(runner.ids, target.model.vocabulary)

    def propose(self, contexts: Sequence[Context], limits: Sequence[int]) -> list[Draft]:
        drafts = list(map(GrowingDraft, contexts, limits))
        ready = [d for d in drafts if self.cache.is_current(d.context._memory, d.context.tokens)]
        for draft in ready:
            self._list_tokens(draft.context)
        self._draft(ready)
        return [each.finished() for each in drafts]

    def reset(self) -> None:
        if self.runner.shortlist:
            self.runner.shortlist.reset()

    def _list_tokens(self, context: Context) -> None:
        """Adds a sequence's new tokens to the shared shortlist, unless it has a cache salt."""
        if (shortlist := self.runner.shortlist) and not context.cache_salt:
            progress, length = context._memory.drafter_progress, len(context.tokens)
            shortlist.add(context.tokens[max(progress.num_listed, length - MOST_LISTED) :])
            progress.num_listed = length

    def _draft(self, drafts: list[GrowingDraft]) -> None:
        raise NotImplementedError

    def _run_ahead(self, active: list[tuple[GrowingDraft, Work]]) -> None:
        """Has the backend make the whole drafts, from each one's first work."""
        work = [
            Work(span._replace(picks=[self._picker.for_backend(draft.context)]), inputs)
            for draft, (span, inputs) in active
        ]
        found = self.runner.draft(work, [draft.limit for draft, _ in active])
        for (draft, _), picks in zip(active, found, strict=True):
            draft.take(picks)


class ChainProposer(StateProposer):
    """Drafts token by token, each from the state that gave the one before."""

    def _draft(self, drafts: list[GrowingDraft]) -> None:
        graph, active = self.runner.graphs.filling, []
        for draft in drafts:
            memory, tokens = draft.context._memory, draft.context.tokens
            memory.reserve(len(tokens) + draft.limit - 1)
            draft.limit = min(draft.limit, memory.capacity - len(tokens) + 1)
            if work := self.cache.pending(memory, tokens, len(tokens), 1):
                active.append((draft, work))
        if self.runner.picks:
            return self._run_ahead(active)
        while active:
            results = self.runner.run(graph, [work for _, work in active])
            graph = self.runner.graphs.drafting
            active = [
                (draft, self._following(draft, result))
                for (draft, _), result in zip(active, results, strict=True)
                if self._picker.extend(draft, result.outputs[LOGITS][0], result.argmax_ids[0])
                and draft.is_worth_a_pass
            ]

    def _following(self, draft: GrowingDraft, result: Result) -> Work:
        position = len(draft.context.tokens) + len(draft.tokens) - 1
        span = self.cache.span(draft.context._memory, [draft.newest], position, 1)
        return Work(span, {HIDDEN_STATE: result.outputs[HIDDEN_STATE]})


class BlockProposer(StateProposer):
    """Runs the newest token and a row of masks, and picks the draft from left to right."""

    def _draft(self, drafts: list[GrowingDraft]) -> None:
        graphs, block = self.runner.graphs, self.runner.graphs.block
        assert block
        fills, active, blocks = [], [], []
        for draft in drafts:
            memory, tokens = draft.context._memory, draft.context.tokens
            start = len(tokens) - 1
            memory.reserve(start + block.size)
            rows = min(block.size, memory.capacity - start)
            if wanted := rows - block.first_row:
                fills.append(self.cache.pending(memory, tokens, start, 0))
                masked = [tokens[-1], *[block.mask_token] * (rows - 1)]
                blocks.append(Work(self.cache.span(memory, masked, start, wanted)))
                draft.limit = min(draft.limit, wanted)
                active.append(draft)
        list(self.runner.run(graphs.filling, [work for work in fills if work]))
        if self.runner.picks:
            return self._run_ahead(list(zip(active, blocks, strict=True)))
        pending = list(zip(active, self.runner.run(graphs.drafting, blocks), strict=True))
        while pending:
            markov = block.markov
            pending = self._extend_by_markov(pending, markov) if markov else self._extend(pending)

    def _extend(self, pending: ActiveDrafts) -> ActiveDrafts:
        row = len(pending[0][0].tokens)
        return [
            (draft, result)
            for draft, result in pending
            if self._picker.extend(draft, result.outputs[LOGITS][row], result.argmax_ids[row])
        ]

    def _extend_by_markov(self, pending: ActiveDrafts, markov: Graph) -> ActiveDrafts:
        row, kept = len(pending[0][0].tokens), []
        work = [
            Work(Span((draft.newest,), 0, (), 1), {n: e[row : row + 1] for n, e in outputs.items()})
            for draft, (_, outputs) in pending
        ]
        for (draft, result), (ids, own) in zip(pending, self.runner.run(markov, work), strict=True):
            confidence = own[CONFIDENCE].item() if CONFIDENCE in own else None
            if self._picker.extend(draft, own[LOGITS][0], ids[0], confidence):
                kept.append((draft, result))
        return kept
