"""Reads a compiled kernel's listings loop by loop."""

import re
from collections import Counter
from typing import NamedTuple


class Loop(NamedTuple):
    opcodes: Counter  # without their suffixes
    lines: list
    files: Counter  # of the source


def matrix_loops(sass):
    """Returns the innermost loops of NVIDIA's machine code that have a matrix instruction."""
    labels, lines, files, file, spans = {}, [], [], "", []
    for line in sass.splitlines():
        if found := re.match(r"(\.L_x_\d+):", line):
            labels[found[1]] = len(lines)
        elif found := re.search(r'//## File ".*?(\w+)\.py"', line):
            file = found[1]
        elif found := re.match(r"\s+/\*\w+\*/\s+(?:@!?\w+ )?(.*);", line):
            lines.append(found[1])
            files.append(file)
            target = re.search(r"BRA.*(\.L_x_\d+)", found[1])
            if target and target[1] in labels:
                spans.append((labels[target[1]], len(lines)))
    spans = [(a, b) for a, b in spans if any("MMA" in line for line in lines[a:b])]
    return [
        Loop(Counter(re.split("[. ]", x)[0] for x in lines[a:b]), lines[a:b], Counter(files[a:b]))
        for a, b in spans
        if not any(a <= c and d <= b and (a, b) != (c, d) for c, d in spans)
    ]


def float_sums(ttgir):
    """Returns how many values each sum of floats adds up."""
    pattern = r'"tt\.reduce"\(%\S+\) <\{axis = (\d).*?\}\) : \(tensor<([\dx]+)x(\w+)'
    return [
        int(found[2].split("x")[int(found[1])])
        for found in re.finditer(pattern, ttgir, re.DOTALL)
        if "arith.addf" in found[0]
    ]


def dot_loops(ttgir):
    """Returns the text of each `scf.for` that has a product of its own."""
    lines, loops = ttgir.splitlines(), []
    for first, line in enumerate(lines):
        if "scf.for " in line:
            end = " " * (len(line) - len(line.lstrip())) + "}"
            last = next(i for i in range(first + 1, len(lines)) if lines[i].startswith(end))
            text = "\n".join(lines[first + 1 : last])
            if re.search(r"tt\.dot|warp_group_dot ", text) and "scf.for " not in text:
                loops.append(text)
    return loops
