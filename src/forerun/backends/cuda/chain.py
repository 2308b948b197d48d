"""Runs a chain of steps with one upload and one download. Most chains are a single step."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise, starmap

import numpy as np

from forerun.arithmetic import ceil_div
from forerun.backends.backend import Link
from forerun.backends.cuda.device import DeviceError, Grid
from forerun.backends.cuda.job import Job
from forerun.backends.cuda.picks import PICKED
from forerun.backends.cuda.records import COPY_BYTES, ROW_BYTES, TABLES_BYTES, Copy, Launch
from forerun.backends.cuda.upload import Upload, uploaded
from forerun.backends.step import NO_ROWS, StepResult
from forerun.graph.plan import pack_records


class Chain:
    """A Chain's last steps are one launch of the persistent kernel, if they have few rows.

    Its upload begins with all that comes back: the barriers' counters, and then the picks.
    """

    def __init__(self, links: Sequence[Link], jobs: Sequence[Job]) -> None:
        self._links, self._jobs, self._memory = links, jobs, jobs[0].memory
        # These two say where each job's part begins, in units of a pick's bytes.
        self._counters = [0, *accumulate(job.program.num_barriers for job in jobs)]
        self._picks = list(accumulate((job.selected for job in jobs), initial=self._counters[-1]))
        self._joined = len(jobs)  # the first of those that are one launch
        while len(jobs) > 1 and self._joined and self._may_join(jobs[self._joined - 1]):
            self._joined -= 1
        self.commons: list[Launch] = []

    def _may_join(self, job: Job) -> bool:
        return job.program.is_one_launch and job.kernels is self._jobs[-1].kernels

    def run(self) -> list[StepResult]:
        """Returns the result of each step that has run. Only a single step has outputs."""
        device, outputs = self._memory.device, NO_ROWS
        joined = uploaded(self._memory, self._put)
        self._jobs[0].upload_inputs(self.commons[0])  # Those of later steps are fed.
        for job, common in zip(self._jobs[: self._joined], self.commons, strict=False):
            for stage in range(2 if common.num_feeds else 0):
                copies = Launch(common.feeds + stage * common.num_feeds * COPY_BYTES, 0)
                device.launch(job.kernels, Grid("copy", common.num_feeds), copies)
            outputs = job.run(common._replace(num_feeds=0) if common.num_feeds else common)
        if joined:
            device.launch(self._jobs[-1].kernels, *joined)
        device.download(self._memory.area("step"), found := np.empty(self._picks[-1], PICKED))
        tokens, stops, logits, chances = (found[name].tolist() for name in PICKED.names or ())
        if min(tokens[: self._counters[-1]], default=0) < 0:
            raise DeviceError("its blocks waited too long for each other")
        results = []
        for own in starmap(slice, pairwise(self._picks)):
            results.append(StepResult(tokens[own], outputs, (), logits[own], chances[own]))
            if any(stops[own]):
                break
        return results

    def _put(self, upload: Upload) -> tuple[Grid, Launch] | None:
        """Puts all tables there, and returns the launch of the joined steps."""
        size = PICKED.itemsize
        start = upload.put(bytes(size * self._picks[-1]))
        self.commons = [
            job.put(upload, start + size * counter, start + size * picks)
            for job, counter, picks in zip(self._jobs, self._counters, self._picks, strict=False)
        ]
        feeds = [list(self._feeds(index)) for index in range(1, len(self._jobs))]
        ends = [[0, *accumulate(16 * ceil_div(c.bytes, 16) for c in each)] for each in feeds]
        middle = self._memory.area("feeds", max(each[-1] for each in ends)) if feeds else 0
        for index, (copies, offsets) in enumerate(zip(feeds, ends, strict=True), 1):
            pairs = [(each, middle + offset) for each, offset in zip(copies, offsets, strict=False)]
            stages = [Copy(place, source, size) for (_, source, size), place in pairs]
            stages += [Copy(target, place, size) for (target, _, size), place in pairs]
            address = upload.put(pack_records(stages))
            self.commons[index] = self.commons[index]._replace(feeds=address, num_feeds=len(copies))
        joined = None
        for index in reversed(range(self._joined, len(self._jobs))):
            job, after = self._jobs[index], upload.put(pack_records([joined[1]])) if joined else 0
            ((grid, launch, _),) = job.program.body.each(self.commons[index], job.selected)
            joined = grid, launch._replace(next=after)
        return joined

    def _feeds(self, index: int) -> Iterator[Copy]:
        """Yields the copies that bring a step its tokens and inputs from earlier ones."""
        own, (*_, tokens, inputs) = self.commons[index], self._links[index]
        if tokens:
            for row, source in enumerate(tokens.rows):
                pick = self.commons[tokens.link].picked + source * PICKED.itemsize
                yield Copy(own.tables + TABLES_BYTES + row * ROW_BYTES, pick, 4)
        if not inputs:
            return
        plan, earlier = (self._jobs[each].program.plan for each in (index, inputs.link))
        for name, place in plan.inputs.items():
            target, made = plan.buffers[place], earlier.buffers[earlier.outputs[name]]
            for row, source in enumerate(inputs.rows):
                yield Copy(
                    own.scratch + target.offset + row * target.stride,
                    self.commons[inputs.link].scratch + made.offset + source * made.stride,
                    4 * target.width,
                )
