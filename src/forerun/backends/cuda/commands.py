"""Writes the commands of a step, and groups them into launches. csrc/gpu/command.h reads them."""

import struct
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

from forerun import layout
from forerun.arithmetic import ceil_div
from forerun.backends.cuda import records as r
from forerun.backends.cuda import sizes
from forerun.backends.cuda.device import Grid
from forerun.backends.cuda.memory import DeviceMemory
from forerun.backends.cuda.phases import Phase
from forerun.backends.cuda.records import Launch, Schedule, Stream
from forerun.backends.cuda.scratch import Scratch
from forerun.backends.cuda.source import NUMBERS, PRODUCTS, RECURRENT, SPREAD
from forerun.graph.op import Op, UnsupportedOpError
from forerun.graph.plan import BUFFER_FIELDS, OPERAND_FIELDS, pack_records
from forerun.graph.weights import Operand, Weight
from forerun.layout import ABSENT, PANEL_CHANNELS, Buffer, Encoding, Instruction, Opcode
from forerun.quantization.formats import panel_bytes

LOOPING_BLOCKS = 4  # for each multiprocessor, in the kernels whose blocks take job after job
PICK_GRID = Grid("pick", 1, r.CONTEXT_BYTES + r.WORK_BYTES)


class Command(NamedTuple):
    op: Instruction
    schedule: Schedule
    stream: Stream


class Batch(NamedTuple):
    """A Batch is the commands of one launch. Its grid is for one tile of rows, if it has tiles."""

    grid: Grid
    commands: Sequence[Command]
    tile_rows: int = 0
    is_selected: bool = False  # Its tiles are of the step's selected rows.
    pauses: Sequence[Op] = ()  # The host sees to these first.

    def grid_for(self, rows: int, selected: int) -> Grid:
        count = selected if self.is_selected else rows
        tiles = ceil_div(count, self.tile_rows) if self.tile_rows else 1
        return self.grid._replace(blocks=self.grid.blocks * tiles)


class Commands:
    """Makes the commands for one layout of scratch memory."""

    def __init__(
        self, scratch: Scratch, memory: DeviceMemory, places: Mapping[Weight, int]
    ) -> None:
        """`places` has the addresses of any weights that stream through the device."""
        self._scratch, self._memory, self._places = scratch, memory, places
        self._formats = memory.config.split.with_slots(memory.config.formats)
        self._operands, self._caches = scratch.lowered.operands, scratch.lowered.caches
        self._routed = set[int]()  # the routes that an earlier product has read
        self._multiprocessors = memory.device.multiprocessors

    def persistent(self, phases: Sequence[Phase]) -> Batch:
        """Returns the one launch that runs a step of few rows."""
        self._routed.clear()
        grid = Grid("step", self._multiprocessors, r.MOST_SHARED_BYTES, is_cooperative=True)
        return Batch(grid, [command for phase in phases for command in self._of_phase(phase)])

    def tiled(self, phases: Sequence[Phase]) -> list[Batch]:
        """Returns the launches that run some phases of a larger step."""
        return [batch for phase in phases for batch in self._tiled(phase)]

    def _tiled(self, phase: Phase) -> Iterator[Batch]:
        for kernel, some in groupby(self._of_phase(phase), lambda c: _shared_kernel(c.op.opcode)):
            commands, room = list(some), r.CONTEXT_BYTES + r.WORK_BYTES
            if kernel == "recur":
                yield Batch(Grid(kernel, LOOPING_BLOCKS * self._multiprocessors, room), commands)
            elif kernel:
                is_selected = all(self._is_selected(each.op) for each in commands)
                yield Batch(Grid(kernel, 1, room), commands, 1, is_selected)
            else:
                yield from map(self._alone, commands)

    def _alone(self, command: Command) -> Batch:
        op, looping = command.op, LOOPING_BLOCKS * self._multiprocessors
        if op.opcode == Opcode.ATTEND:
            room = sizes.attention_bytes(self._caches[op.cache], command.schedule.tile_queries)
            return Batch(Grid("attend", looping, r.CONTEXT_BYTES + room), [command])
        weight = self._matrix(op.weight)
        format, strips = self._formats[weight], command.stream.panels * (1 + (op.gate != ABSENT))
        pieces = sizes.Pieces.of(format)
        blocks, rows = ceil_div(strips, r.TILE_STRIPS), pieces.tile_rows
        if op.opcode == Opcode.EXPERTS:
            grid = Grid(f"experts_{format.name}", blocks * weight.experts, pieces.expert_bytes)
            return Batch(grid, [command])
        grid = Grid(f"multiply_{format.name}", blocks, pieces.shared_bytes(rows))
        return Batch(grid, [command], rows, self._is_selected(op))

    def _is_selected(self, op: Instruction) -> bool:
        return bool(self._scratch.buffers[op.input if op.output == ABSENT else op.output].selected)

    def _address_of(self, operand: Operand) -> int:
        streamed = isinstance(operand, Weight) and self._places.get(operand)
        return streamed or self._memory.address_of(operand)

    def _matrix(self, operand: int) -> Weight:
        weight = self._operands[operand]
        assert isinstance(weight, Weight)
        return weight

    def _of_phase(self, phase: Phase) -> Iterator[Command]:
        streams = [self._stream(op) if op.opcode in PRODUCTS else Stream() for op in phase]
        costs = [0 if each.choices else each.panels * each.panel_cost for each in streams]
        packed, first_block = None, 0
        for index, (op, stream) in enumerate(zip(phase, streams, strict=True)):
            schedule = self._schedule(op)
            own = (op.input, op.norm_weight, op.epsilon, schedule.encoding, schedule.zero_point)
            schedule = schedule._replace(
                ends_phase=index + 1 == len(phase),
                keeps_packed=own == packed,
                first_block=first_block,
            )
            shared = stream._replace(first_cost=sum(costs[:index]), phase_cost=sum(costs))
            yield Command(op, schedule, shared)
            packed = own
            if op.opcode == Opcode.CONVOLVE:
                first_block += ceil_div(self._scratch.buffers[op.input].width, r.THREADS)

    def _schedule(self, op: Instruction) -> Schedule:
        if op.opcode == Opcode.ATTEND:
            is_few = self._scratch.rows <= r.FEW_ROWS
            return Schedule(tile_queries=sizes.tile_queries(self._caches[op.cache], is_few))
        if op.opcode in (Opcode.NORM, Opcode.LAYER_NORM, Opcode.PACK):
            self._check_sums(op)
        if op.opcode == Opcode.ARGMAX and self._scratch.buffers[op.input].width > r.MOST_LOGITS:
            raise UnsupportedOpError(f"the cuda backend takes up to {r.MOST_LOGITS} logits")
        if op.opcode not in (*PRODUCTS, Opcode.EMBED, Opcode.LOOKUP, Opcode.SHRINK):
            return Schedule()
        weight, numbers = self._matrix(op.weight), self._memory.weight_numbers
        format = self._formats[weight]
        gate = 0 if op.gate == ABSENT else numbers.get(self._matrix(op.gate), 0)
        schedule = Schedule(
            format=NUMBERS[format.name], weight_number=numbers.get(weight, 0), gate_number=gate
        )
        if op.opcode not in PRODUCTS:
            return schedule
        inputs, columns = self._scratch.buffers[op.input], weight.shape[1]
        if inputs.width != columns:
            if ceil_div(columns, layout.BLOCK_VALUES) % (format.unit_values // layout.BLOCK_VALUES):
                raise UnsupportedOpError(f"{weight.name} is not whole units of {format.name}")
            size = ceil_div(columns, layout.BLOCK_VALUES) * sizes.block_bytes(format)
            schedule = schedule._replace(choice_bytes=size)
        if inputs.encoding != Encoding.ROWS:
            return schedule
        stride = sizes.local_stride(format, inputs.width, self._scratch.rows)
        encoding, zero_point = format.packing
        return schedule._replace(local_stride=stride, encoding=encoding, zero_point=zero_point)

    def _check_sums(self, op: Instruction) -> None:
        """Refuses a norm whose sums, of each group and each segment, overflow the work area."""
        size = width = self._scratch.buffers[op.input].width
        if op.opcode == Opcode.NORM:
            gains = self._operands[op.weight]
            size = op.size or (gains.num_values if isinstance(gains, Weight) else len(gains))
        if 4 * width // size * (2 + ceil_div(size, layout.SEGMENT_VALUES)) > r.WORK_BYTES:
            raise UnsupportedOpError(
                f"the cuda backend cannot norm {width} values in runs of {size}"
            )

    def _stream(self, op: Instruction) -> Stream:
        weight = self._matrix(op.weight)
        format, (channels, columns) = self._formats[weight], weight.shape
        stream = Stream(
            self._address_of(weight),
            0 if op.gate == ABSENT else self._address_of(self._operands[op.gate]),
            panel_bytes(format, columns),
            panel_bytes(format, layout.SEGMENT_VALUES),
            sizes.Pieces.of(format).bytes,
            ceil_div(columns, layout.SEGMENT_VALUES),
            ceil_div(channels, PANEL_CHANNELS),
            ceil_div(panel_bytes(format, columns) * (1 + (op.gate != ABSENT)), 1024),
            selected=self._is_selected(op),
        )
        if op.routes == ABSENT:
            return stream
        routes, is_first = self._scratch.buffers[op.routes], op.routes not in self._routed
        self._routed.add(op.routes)
        return stream._replace(
            choices=routes.width // 2,
            routes=routes.offset,
            route_stride=routes.stride,
            first_expert=op.first,
            experts=weight.experts,
            awaits_routes=is_first,
        )

    def upload(self, batches: Sequence[Batch], first_row: int = 0) -> list[Launch]:
        """Copies commands to the device, for the pass that begins at a selected row."""
        commands, streams, launches = bytearray(), bytearray(), []
        for batch in batches:
            own = [each.stream for each in batch.commands if each.stream.panels]
            launches.append(Launch(len(commands), len(batch.commands), len(streams), len(own)))
            commands += b"".join(self._packed(each, first_row) for each in batch.commands)
            streams += pack_records(own)
        start = self._memory.constant(bytes(commands + streams))
        return [
            each._replace(
                commands=start + each.commands, streams=start + len(commands) + each.streams
            )
            for each in launches
        ]

    def _packed(self, command: Command, first_row: int) -> bytes:
        """Returns a command's bytes. Its instruction indexes the command's own tables."""
        op = command.op
        buffers, operands = (
            {name: getattr(op, name) for name in names if getattr(op, name) != ABSENT}
            for names in (BUFFER_FIELDS, OPERAND_FIELDS)
        )
        indices = {name: i for names in (buffers, operands) for i, name in enumerate(names)}
        own = op._replace(**indices, cache=min(op.cache, 0))
        places = pack_records([self._scratch.buffer(each, first_row) for each in buffers.values()])
        parts = [
            *(pack_records([record]) for record in (command.schedule, command.stream, own)),
            places.ljust(r.COMMAND_BUFFERS * 8 * len(Buffer._fields), b"\0"),
            b"".join(map(self._weight, operands.values())).ljust(r.COMMAND_WEIGHTS * 40, b"\0"),
            b"" if op.cache == ABSENT else self._cache(op.cache),
        ]
        return b"".join(parts).ljust(r.COMMAND_BYTES, b"\0")

    def _weight(self, index: int) -> bytes:
        """Returns the Weight of csrc/kernels/api.h."""
        operand = self._operands[index]
        address = self._address_of(operand)
        if not isinstance(operand, Weight):
            return struct.pack("5q", address, 0, 1, len(operand), 0)
        if (format := self._formats.get(operand)) is None:
            return struct.pack("5q", address, 0, 1, operand.num_values, 0)
        grid = self._memory.constant(format.grid.tobytes())
        return struct.pack("5q", address, 0, *operand.shape, grid)

    def _cache(self, index: int) -> bytes:
        """Returns the KvCache of csrc/kernels/api.h."""
        record = self._memory.caches.records[self._caches[index]]
        slabs = record.pages * self._memory.config.page_size // layout.SLAB_POSITIONS
        address = self._memory.cache + 2 * record.offset
        return pack_records([record]) + struct.pack("2q", address, slabs)


def _shared_kernel(opcode: int) -> str:
    """Returns the kernel that runs an op with its neighbours in a large step, if any does."""
    if opcode in SPREAD:
        return "recur" if opcode in RECURRENT else ""
    return PICK_GRID.kernel if opcode == Opcode.ARGMAX else "rowwise"
