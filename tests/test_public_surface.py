"""A program that uses a line of public_surface.txt must keep working: add lines, and change none.

`python tests/test_public_surface.py` writes the file anew.
"""

import dataclasses
import enum
import importlib
import inspect
import typing
from pathlib import Path

from forerun import LLM
from forerun.cli.main import build_parser
from forerun.llm import engine_of

PINNED = Path(__file__).with_name("public_surface.txt")
MODULES = ("forerun", "forerun.config", "forerun.devices", "forerun.speculation")


def parameters(name, function):
    yield name
    for index, each in enumerate(inspect.signature(function).parameters.values()):
        place = f"{index}: " if each.kind == each.POSITIONAL_OR_KEYWORD else ""
        if not each.name.startswith("_") and each.name != "self":
            yield f"{name}({place}{each.replace(annotation=each.empty)})"


def is_function(member):
    return inspect.isfunction(member) or inspect.ismethod(member)


def python_surface():
    for module in map(importlib.import_module, MODULES):
        for short in module.__all__:
            name, item = f"{module.__name__}.{short}", getattr(module, short)
            if issubclass(item, enum.Enum):
                yield from (f"{name}.{member}" for member in item.__members__)
                continue
            if typing.is_typeddict(item):
                yield from (f"{name}[{key!r}]" for key in item.__annotations__)
                continue
            # Only Forerun makes the others, so their fields are public, and not their constructors.
            if short in ("CompletionOutput", "RequestOutput", "Logprob", "Verdict", "Context"):
                fields = dataclasses.fields(item) if dataclasses.is_dataclass(item) else ()
                yield from (f"{name}.{each.name}" for each in fields if each.name[0] != "_")
            else:
                yield from parameters(name, item)
            for method, function in inspect.getmembers(item, is_function):
                if not method.startswith("_"):
                    yield from parameters(f"{name}.{method}", function)


def surface(model):
    from forerun.server.app import Options, create_app

    yield from python_surface()
    for command, parser in build_parser()[1].items():
        yield from (f"forerun {command} {flag}" for flag in parser._option_string_actions)
    for path, methods in (
        create_app(engine_of(LLM(model)), Options(["m"])).openapi()["paths"].items()
    ):
        yield from (f"{method.upper()} {path}" for method in methods)


def test_it_is_as_pinned(llama):
    assert set(surface(llama)) == set(PINNED.read_text().splitlines())


if __name__ == "__main__":
    import tempfile

    import tiny

    with tempfile.TemporaryDirectory() as folder:
        PINNED.write_text(
            "\n".join(sorted(set(surface(tiny.make_checkpoint(Path(folder)))))) + "\n"
        )
