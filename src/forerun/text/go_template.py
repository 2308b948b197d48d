"""Translates the Go template of an Ollama model into a Jinja chat template.

The result is one macro, which `go_chat` runs on a conversation. Each Go variable becomes an
attribute of a namespace, since Jinja forgets what a loop assigns. Of the source, only string
literals and decimal numbers reach the result, so nothing in it can become Jinja's syntax.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import NoReturn

from forerun.text.chat_template import check_syntax
from forerun.text.go_values import FUNCTIONS, VERB

MAX_CHARACTERS, MAX_TOKENS, MAX_DEPTH = 1 << 20, 5000, 48
_SPACE = " \t\r\n"
_COMMENT = re.compile(r"/\*(?:(?!\*/).)*\*/(?:[ \t\r\n]-)?}}", re.S)
_TOKEN = re.compile(
    r"""[ \t\r\n]+-}} | [ \t\r\n]*}} | [ \t\r\n]*(?P<token>
        :=|[=,|(] | \)(?:\.\w+)*
        | (?:"(?:[^"\\\n]|\\.)*" | `[^`]*` | -?[\w$.]+)(?=[ \t\r\n,|:=()]|}}))""",
    re.X,
)
_PATH = re.compile(r"(\$\w*|\)|(?=\.))((?:\.[^\W\d]\w*)*)")
_ESCAPE = re.compile(r"\\(x[0-7][\da-fA-F]|u[\da-fA-F]{4}|U[\da-fA-F]{8}|[01][0-7]{2}|.)")
_ESCAPED = dict(zip('abfnrtv\\"', '\a\b\f\n\r\t\v\\"', strict=True))
_CONSTANTS = {"true": "true", "false": "false", "nil": "none"}


def jinja_of(source: str) -> str:
    """Returns a chat template that gives the prompts that Ollama makes with this Go template."""
    if len(source) > MAX_CHARACTERS:
        _refuse(f"more than {MAX_CHARACTERS} characters")
    pieces = list(_pieces(source))
    paths = (_PATH.fullmatch(each) for p in pieces if isinstance(p, list) for each in p)
    names = {name.lower() for path in paths if path for name in path[2].split(".")}
    by_turns = "messages" not in names
    if by_turns and "response" not in names:
        pieces.append([".Response"])
    # A template that names an effort is taken to know efforts.
    effort = "reasoning_effort | default(none)" if "thinklevel" in names else "none"
    thinks = f"enable_thinking | default({'true' if 'thinking' in names else 'none'})"
    lines = [
        "{%- macro prompt(root, is_last) %}",
        "{%- set ns = namespace(root=root) %}",
        *_Writer(by_turns).written(pieces),
        "{%- endmacro %}",
        f"{{{{- go_chat(prompt, {by_turns}, messages, tools, add_generation_prompt,",
        f"    {thinks}, {effort}) }}}}",
    ]
    check_syntax(template := "\n".join(lines))
    return template


def _refuse(construct: str) -> NoReturn:
    raise ValueError(f"cannot translate a Go template with {construct}")


def _pieces(source: str) -> Iterator[str | list[str]]:
    """Yields the texts, trimmed as their neighbours ask, and the tokens of each action."""
    at, trims, budget = 0, False, MAX_TOKENS
    while True:
        start = source.find("{{", at)
        text = source[at : start if start >= 0 else None]
        text, at = text.lstrip(_SPACE) if trims else text, start + 2
        if start < 0:
            yield text
            return
        if re.fullmatch(f"-[{_SPACE}]", source[at : at + 2]):
            text, at = text.rstrip(_SPACE), at + 2
        yield text
        if not (match := _COMMENT.match(source, at)):
            tokens = []
            while (match := _TOKEN.match(source, at)) and match["token"]:
                tokens.append(match["token"])
                at = match.end()
                budget -= 1 if tokens[-1][0] in '"`' else 1 + tokens[-1].count(".")
            if not match or not tokens:
                _refuse(f"the action {source[start : start + 60]!r}")
            yield tokens
        if (budget := budget - 1) < 0:
            _refuse(f"more than {MAX_TOKENS} actions and words in them")
        at, trims = match.end(), match[0].endswith("-}}")


def _quoted(text: str) -> str:
    """Returns a Jinja string. It escapes little, since an answer's format is found in the text."""
    return "'" + text.replace("\\", "\\\\").replace("'", "\\'").replace("\r", "\\r") + "'"


def _unescaped(escape: re.Match[str]) -> str:
    code = escape[1]
    if len(code) == 1:
        return _ESCAPED.get(code) or _refuse(f"the escape {escape[0]}")
    number = int(code, 8) if code[0] in "01" else int(code[1:], 16)
    is_valid = number < 0xD800 or 0xE000 <= number < 0x110000
    return chr(number) if is_valid else _refuse(f"the escape {escape[0]}")


@dataclass
class _Block:
    """Holds an open `if`, `with` or `range`. Its strings are names in the Jinja template."""

    keyword: str
    dot: str
    subject: str = ""  # what it tests, or goes through
    variables: dict[str, str] = field(default_factory=dict)
    declared: dict[str, str] = field(default_factory=dict)  # the variables that `else` keeps
    is_chained: bool = False  # It follows an `else`, whose `end` it shares.
    is_in_else: bool = False


class _Writer:
    """Writes the Jinja for one template. It takes each action's tokens off the front of a list."""

    def __init__(self, by_turns: bool) -> None:
        self._blocks = [_Block("", "root", variables={"$": "ns.root"})]
        self._names = (f"ns.v{number}" for number in count())
        self._lines: list[str] = []
        self._by_turns, self._is_cut = by_turns, False

    def written(self, pieces: list[str | list[str]]) -> list[str]:
        for piece in filter(None, pieces):
            if isinstance(piece, str):
                self._write(f"{{{{- {_quoted(piece)} }}}}")
            else:
                self._action(piece)
        if self._blocks[1:]:
            _refuse(f"no 'end' to its {self._blocks[-1].keyword!r}")
        return self._lines

    def _write(self, line: str) -> None:
        """Writes a line, which the last turn leaves out if it comes after `.Response`."""
        self._lines += ["{%- if not is_last %}", line, "{%- endif %}"] if self._is_cut else [line]

    def _tag(self, statement: str) -> None:
        self._lines.append(f"{{%- {statement} %}}")

    def _action(self, tokens: list[str]) -> None:
        match tokens:
            case ["if" | "with" | "range" as keyword, *rest]:
                self._open(keyword, rest)
            case ["else"]:
                self._otherwise()
            case ["else", "if" | "with" as keyword, *rest] if keyword == self._blocks[-1].keyword:
                self._otherwise()
                self._open(keyword, rest).is_chained = True
            case ["end"]:
                self._close()
            case ["break" | "continue" as keyword]:
                loops = [block for block in self._blocks if block.keyword == "range"]
                if not loops or loops[-1].is_in_else:
                    _refuse(f"{keyword!r} outside a 'range'")
                self._write(f"{{%- {keyword} %}}")
            case _:
                cuts = self._by_turns and not self._is_cut and ".Response" in tokens
                if cuts and tokens.index(".Response") < len(tokens) - 1:
                    _refuse("an action that goes on after .Response")
                value, targets = self._declaration(tokens, most=1)
                self._write(
                    f"{{%- set {targets[0]} = {value} %}}"
                    if targets
                    else f"{{{{- go_text({value}) }}}}"
                )
                self._is_cut |= cuts

    def _open(self, keyword: str, tokens: list[str]) -> _Block:
        if len(self._blocks) > MAX_DEPTH:
            _refuse(f"blocks nested more than {MAX_DEPTH} deep")
        block = _Block(keyword, self._blocks[-1].dot, next(self._names))
        self._blocks.append(block)
        value, targets = self._declaration(tokens, most=2 if keyword == "range" else 1)
        block.declared = dict(block.variables)
        self._tag(f"set {block.subject} = {value}")
        for target in targets:
            self._tag(f"set {target} = {block.subject}")
        if keyword == "range":
            key, block.dot = f"key{len(self._blocks)}", f"each{len(self._blocks)}"
            self._tag(f"for {key}, {block.dot} in go_range({block.subject})")
            for target, name in zip(targets[::-1], (block.dot, key), strict=False):
                self._tag(f"set {target} = {name}")
        else:
            self._tag(f"if {block.subject}")
            block.dot = block.subject if keyword == "with" else block.dot
        return block

    def _otherwise(self) -> None:
        block = self._blocks[-1]
        if not block.keyword or block.is_in_else:
            _refuse("a stray 'else'")
        block.is_in_else, block.dot = True, self._blocks[-2].dot
        block.variables = block.declared
        if block.keyword == "range":  # Jinja's own `else` also runs if every pass was cut short.
            self._tag("endfor")
            self._tag(f"if not {block.subject}")
        else:
            self._tag("else")

    def _close(self) -> None:
        block = self._blocks[-1]
        if not block.keyword:
            _refuse("a stray 'end'")
        del self._blocks[-1]
        self._tag("endfor" if block.keyword == "range" and not block.is_in_else else "endif")
        if block.is_chained:
            self._close()

    def _variable(self, name: str) -> str:
        known = (block.variables[name] for block in self._blocks[::-1] if name in block.variables)
        return next(known, None) or _refuse(f"the undefined variable {name!r:.60}")

    def _declaration(self, tokens: list[str], most: int) -> tuple[str, list[str]]:
        """Returns the value of a whole action, and the variables that are to get it."""
        size = 4 if most == 2 and tokens[1:2] == [","] else 2
        names, sign = tokens[:size:2], "".join(tokens[size - 1 : size])
        if sign in (":=", "=") and all(re.fullmatch(r"\$\w*", name) for name in names):
            del tokens[:size]
        else:
            names = []
        value = self._pipeline(tokens, 0)
        if tokens:
            _refuse("a stray ')'")
        if sign == ":=":
            self._blocks[-1].variables |= {name: next(self._names) for name in names}
        return value, list(map(self._variable, names))

    def _pipeline(self, tokens: list[str], depth: int) -> str:
        if depth > MAX_DEPTH:
            _refuse(f"parentheses nested more than {MAX_DEPTH} deep")
        piped: list[str] = []
        while True:
            is_call = tokens and tokens[0] in (*FUNCTIONS, "and", "or")
            function, values = tokens.pop(0) if is_call else "", []
            while tokens and tokens[0][0] not in "|)":
                values.append(self._operand(tokens, depth))
            if not function and (piped or len(values) != 1):
                _refuse("arguments but no function" if values else "a missing value")
            piped = [_call(function, values + piped)] if function else values
            if tokens[:1] != ["|"]:
                return piped[0]
            del tokens[0]

    def _operand(self, tokens: list[str], depth: int) -> str:
        token, value = tokens.pop(0), self._blocks[-1].dot
        if token == "(":
            value = self._pipeline(tokens, depth + 1)
            token = tokens.pop(0) if tokens else _refuse("no ')' to its '('")
        if path := _PATH.fullmatch(token):
            value = self._variable(path[1]) if token[0] == "$" else value
            fields = ", ".join(map(_quoted, path[2].split(".")[1:]))
            return f"go_field({value}, {fields})" if fields else value
        if token == ".":
            return value
        if token[0] == "`":
            return _quoted(token[1:-1].replace("\r", ""))
        if token[0] == '"':
            return _quoted(_ESCAPE.sub(_unescaped, token[1:-1]))
        if re.fullmatch(r"-?(0|[1-9][0-9]{0,17})", token):
            return token
        if token in FUNCTIONS:
            return _call(token, [])
        return _CONSTANTS.get(token) or _refuse(f"{token[:60]!r}")


def _call(function: str, arguments: list[str]) -> str:
    if function in ("and", "or"):  # Like Go's, Jinja's stop at the value that decides, and give it.
        return f"({f' {function} '.join(arguments)})" if arguments else _refuse(f"{function!r}")
    if function == "printf":
        pattern = "".join(arguments[:1])
        if not pattern.startswith("'") or "%" in VERB.sub("", pattern):
            _refuse("a 'printf' whose format is not a string of %s, %d and %v")
    return f"go_{function}({', '.join(arguments)})"
