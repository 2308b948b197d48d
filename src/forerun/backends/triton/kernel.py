"""Defines the persistent kernel, whose blocks claim tasks in order, iteration after iteration.

Progress. A block waits only for tasks that come before its own. Blocks that are running hold those,
since a block claims nothing until it runs. So no grid, however large, can deadlock. Each wait is
bounded all the same, and one that runs out is reported to the host.

Ordering. Let task A write what task B reads or overwrites; the plan then has a chain of events
from A to B. Every thread of A's block passes a barrier after its stores, and then one thread adds
to the event's counter, with release at the GPU's scope. The barrier orders the block's stores
before that release, and a release is cumulative. Each addition is a read-modify-write, so the
counter's final value continues the release sequence of every task that signals it. One thread of
B's block reads that value with acquire, and a barrier then orders the block's loads after it. Thus
A happens before B, and the relation is transitive along the chain. Only constants are read through
the non-coherent cache. The cursor orders nothing, and is relaxed.

Parts. Tasks that share a tile each add to one counter, with both release and acquire, between two
barriers. The last of them therefore sees what all have stored, and finishes the tile. None waits.

Iterations. The last task of an iteration waits for all others, rewrites the step, and releases
CLOSED. A block acquires that before it touches a task of the next. So iterations never overlap, and
the counters need no reset: an event of n tasks is complete in iteration i at n * (i + 1).
"""

import triton
import triton.language as tl

from forerun.backends.triton import attention, experts, picking, products, recurrent, rowwise
from forerun.backends.triton import records as r
from forerun.backends.triton.common import IS_INTERPRETED, clock, condition, field


@triton.jit
def _wait(counter: tl.tensor, target: tl.tensor, most_polls: tl.tensor) -> tl.tensor:
    """Polls a counter and returns its last value, which is below `target` only on a timeout."""
    seen, polls = tl.atomic_add(counter, 0, sem="acquire", scope="gpu"), 0
    while (seen < target) & (polls < most_polls):
        seen = tl.atomic_add(counter, 0, sem="acquire", scope="gpu")
        polls += 1
    tl.debug_barrier()
    return seen


@triton.jit
def _signal(counter: tl.tensor, amount: tl.tensor) -> None:
    tl.debug_barrier()
    tl.atomic_add(counter, amount, sem="release", scope="gpu")


@triton.jit
def _run_matrix(
    record: tl.tensor,
    memory: tl.tuple,
    row: tl.tensor,
    end: tl.tensor,
    column: tl.tensor,
    share: tl.tuple,
    KIND: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    weights, scratch, step, _, _ = memory
    if KIND.is_table:
        products.embed(record, weights, scratch, step, row, end, KIND)
    elif KIND.is_routed:
        experts.experts(record, weights, scratch, end, column, share, KIND, TILE)
    else:
        rows = row + tl.arange(0, TILE.rows)
        products.product(
            record, weights, scratch, rows, rows < end, 0 * rows, 0, column, share, KIND, TILE
        )


@triton.jit
def _run(
    task: tl.tensor,
    record: tl.tensor,
    memory: tl.tuple,
    states: tl.tensor,
    peaks: tl.tensor,
    arrivals: tl.tensor,
    KINDS: tl.constexpr,
    TILE: tl.constexpr,
    HEADS: tl.constexpr,
    RECURRENCES: tl.constexpr,
    ROW_OPS: tl.constexpr,
) -> None:
    weights, scratch, step, _, _ = memory
    opcode, kind = field(record, r.OPCODE), field(record, r.KIND)
    row, column = tl.load(task + r.ROW_BEGIN), tl.load(task + r.COLUMN_BEGIN)
    rows = tl.load(step + tl.where(field(record, r.IS_SELECTED) > 0, r.NUM_SELECTED, r.NUM_ROWS))
    end, part = tl.minimum(tl.load(task + r.ROW_END), rows), tl.load(task + r.PART)
    share = part, tl.load(task + r.PARTS), arrivals - part  # A tile's parts follow each other.
    if row < end:
        if (opcode == r.LINEAR) | (opcode == r.EXPERTS) | (opcode == r.EMBED):
            for index in tl.static_range(KINDS.size):
                if kind == index:
                    _run_matrix(record, memory, row, end, column, share, KINDS[index], TILE)
        elif (opcode == r.STORE_KV) | (opcode == r.ATTEND):
            for index in tl.static_range(HEADS.size):
                if kind == index:
                    attention.run(record, memory, row, end, column, share, HEADS[index], TILE)
        elif (opcode == r.CONVOLVE) | (opcode == r.SCAN):
            for index in tl.static_range(RECURRENCES.size):
                if kind == index:
                    recurrent.run(
                        record, weights, scratch, step, states, column, share, RECURRENCES[index]
                    )
        else:
            while row < end:
                if opcode == r.ARGMAX:
                    last = tl.load(task + r.COLUMN_END)
                    picking.find_peak(record, scratch, step, peaks, row, column, last)
                for index in tl.static_range(ROW_OPS.size):
                    if kind == index:
                        if ROW_OPS[index].is_elementwise:
                            rowwise.each_column(record, weights, scratch, row, ROW_OPS[index])
                        else:
                            ROW_OPS[index].run(record, weights, scratch, step, row)
                row += 1


@triton.jit(do_not_specialize=["num_tasks", "num_parts", "most_polls", "end"])
def persistent(
    tasks: tl.tensor,  # the plan's, and then the one that closes an iteration
    waits: tl.tensor,  # (event, its size)
    records: tl.tensor,
    weights: tl.tensor,
    scratch: tl.tensor,
    cache: tl.tensor,
    states: tl.tensor,
    partials: tl.tensor,  # of attention
    step: tl.tensor,
    counters: tl.tensor,
    arrivals: tl.tensor,  # by task: how many parts of the tile that it begins have ended
    peaks: tl.tensor,
    timings: tl.tensor,  # a layout.Timing for each claim
    num_tasks: tl.int32,
    num_parts: tl.int32,
    most_polls: tl.int32,
    end: tl.int32,  # the claim at which this launch stops, for an all-reduce
    KINDS: tl.constexpr,
    TILE: tl.constexpr,
    HEADS: tl.constexpr,
    RECURRENCES: tl.constexpr,
    ROW_OPS: tl.constexpr,
    IS_TIMED: tl.constexpr,
) -> None:
    memory = weights, scratch, step, cache, partials
    closed = 0  # as this block last saw it
    # Hoisted out of this loop, the index arithmetic of every kind of task would fill the registers.
    while condition(closed < r.ENDED, disable_licm=True):
        claimed = clock(TILE.is_amd) if IS_TIMED else 0
        claim = tl.atomic_add(counters + r.CURSOR, 1, sem="relaxed", scope="gpu")
        iteration, index = claim // num_tasks, claim % num_tasks
        task = tasks + index * r.TASK
        record = records + tl.load(task + r.INSTRUCTION) * r.RECORD
        if not IS_INTERPRETED and not TILE.is_amd and not TILE.is_large:  # noqa: SIM102
            if field(record, r.OPCODE) == r.LINEAR:  # Weights wait for no event.
                products.prefetch(record, weights, task)
        if claim >= end:
            closed += r.ENDED
        elif closed < iteration:
            closed = _wait(counters + r.CLOSED, iteration, most_polls)
        is_ready, wait = closed >= iteration, tl.load(task + r.WAIT_BEGIN)
        while is_ready & (closed < r.ENDED) & (wait < tl.load(task + r.WAIT_END)):
            event = counters + r.EVENTS + tl.load(waits + 2 * wait) * r.LINE
            target = tl.load(waits + 2 * wait + 1) * (iteration + 1)
            is_ready = _wait(event, target, most_polls) >= target
            wait += 1

        if is_ready == 0:
            tl.store(step + r.STALLED, index + 1)
            tl.atomic_or(counters + r.CLOSED, r.ENDED, sem="relaxed", scope="gpu")
            closed += r.ENDED
        elif closed < r.ENDED:
            began = clock(TILE.is_amd) if IS_TIMED else 0
            if index == num_tasks - 1:
                picking.pick(step, peaks, num_parts)
                _signal(counters + r.CLOSED, 1 + picking.advance(step, iteration) * r.ENDED)
            else:
                _run(
                    task,
                    record,
                    memory,
                    states,
                    peaks,
                    arrivals + index,
                    KINDS,
                    TILE,
                    HEADS,
                    RECURRENCES,
                    ROW_OPS,
                )
                _signal(counters + r.EVENTS + tl.load(task + r.SIGNAL) * r.LINE, 1)
            if IS_TIMED:
                tl.store(timings + 4 * claim, tl.program_id(0))
                tl.store(timings + 4 * claim + 1, claimed)
                tl.store(timings + 4 * claim + 2, began)
                tl.store(timings + 4 * claim + 3, clock(TILE.is_amd))
