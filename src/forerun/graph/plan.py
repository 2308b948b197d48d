"""Defines a plan, which holds the tasks and events of one step as plain data."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import starmap
from typing import Any, NamedTuple

from forerun.graph.caches import KvCache
from forerun.graph.weights import Operand, Weight
from forerun.layout import ABSENT, Buffer, Encoding, Instruction, Opcode, Task

_FIELDS = Instruction._fields
BUFFER_FIELDS = _FIELDS[_FIELDS.index("output") : _FIELDS.index("weight")]
OPERAND_FIELDS = "weight", "gate", "bias", "table", "norm_weight"


@dataclass(frozen=True)
class Plan:
    rows: int  # the most that a step may have
    scratch_bytes: int
    caches: list[KvCache]
    operands: list[Operand]
    buffers: list[Buffer]
    instructions: list[Instruction]
    tasks: list[Task]  # in the order in which workers claim them
    waits: list[int]
    event_sizes: list[int]  # an event is complete once this many tasks have signalled it
    inputs: dict[str, int]  # the buffers that are filled before the step
    outputs: dict[str, int]

    def waits_of(self, task: Task) -> list[int]:
        return self.waits[task.wait_begin : task.wait_end]

    def as_json(self) -> dict[str, Any]:
        return {
            "rows": self.rows,
            "scratch_bytes": self.scratch_bytes,
            "caches": [cache._asdict() for cache in self.caches],
            "weights": [
                operand._asdict() if isinstance(operand, Weight) else {"values": operand}
                for operand in self.operands
            ],
            "buffers": [
                buffer._asdict() | {"encoding": Encoding(buffer.encoding).name}
                for buffer in self.buffers
            ],
            "instructions": [
                {name: value for name, value in op._asdict().items() if value != ABSENT}
                | {"opcode": list(Opcode)[op.opcode].name}
                for op in self.instructions
            ],
            "tasks": [
                {
                    "instruction": task.instruction,
                    "rows": [task.row_begin, task.row_end],
                    "columns": [task.column_begin, task.column_end],
                    "waits": self.waits_of(task),
                    "signal": task.signal,
                }
                | ({"part": [task.part, task.parts]} if task.parts > 1 else {})
                for task in self.tasks
            ],
            "event_sizes": self.event_sizes,
            "inputs": self.inputs,
            "outputs": self.outputs,
        }


def sources_of(op: Instruction) -> list[int]:
    """Returns the buffers that an instruction reads."""
    return [each for name in BUFFER_FIELDS[1:] if (each := getattr(op, name)) != ABSENT]


def pack_records(records: Sequence[NamedTuple]) -> bytes:
    """Returns the bytes of an array of the C++ struct that layout.py gives these records."""
    if not records:
        return b""
    return b"".join(starmap(_struct_of(type(records[0])).pack, records))


@cache
def _struct_of(record: type) -> struct.Struct:
    kinds = record.__annotations__.values()
    return struct.Struct("=" + "".join("d" if kind is float else "q" for kind in kinds))
