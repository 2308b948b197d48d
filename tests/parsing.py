"""Runs the parser of answers over the pieces of a text."""

import json
from decimal import Decimal

from forerun.chat.calls import Kind
from forerun.chat.parser import AnswerParser
from forerun.chat.turn import Turn


def parsed(pieces, format, tools, **options):
    """Returns the reasoning, the content, and each sound call's name and arguments."""
    turn = Turn(AnswerParser(format, tools, **options), True, True)
    for piece, reason in [*((each, None) for each in pieces), ("", "stop")]:
        turn.feed(piece, reason)
    reasoning, content, calls = (
        [block for block in turn.sound_blocks if block.kind is kind]
        for kind in (Kind.REASONING, Kind.CONTENT, Kind.CALL)
    )
    return (
        "".join(block.text for block in reasoning),
        "".join(block.text for block in content),
        [(block.name, json.loads(block.text, parse_float=Decimal)) for block in calls],
    )
