"""Finds a tokenizer in a folder or a GGUF file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import tokenizers

from forerun.checkpoints.gguf.header import read_header
from forerun.errors import ModelError
from forerun.files import read_json_object, read_text
from forerun.settings import Settings
from forerun.text import from_gguf, from_sentencepiece
from forerun.text.chat_template import find_templates, template_text
from forerun.text.from_sentencepiece import MODEL_FILE
from forerun.text.tokenizer import Tokenizer
from forerun.text.vocabulary import Kind, Vocabulary

DEFINITION_FILE, CONFIG_FILE = "tokenizer.json", "tokenizer_config.json"
PLAIN_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"


def has_tokenizer(path: Path) -> bool:
    if path.is_file():
        return read_header(path).metadata.get("tokenizer.ggml.tokens") is not None
    return (path / DEFINITION_FILE).is_file() or (path / MODEL_FILE).is_file()


def load_tokenizer(
    path: Path, chat_template: str | Path | None = None, metadata: Settings | None = None
) -> Tokenizer:
    """`metadata` is that of a GGUF file, if it has been read already."""
    chosen = _chosen_template(chat_template)
    if path.is_file():
        metadata = metadata or read_header(path).metadata
        vocabulary, special_tokens = from_gguf.read_vocabulary(metadata)
        with _blaming(f"the tokenizer in {path}"):
            backend = vocabulary.backend()
        templates = chosen or from_gguf.read_templates(metadata)
        chat_adds_bos = bool(vocabulary.prefix)
    else:
        config = Settings(
            read_json_object(path / CONFIG_FILE, optional=True), str(path / CONFIG_FILE)
        )
        backend, special_tokens = _from_folder(path, config)
        templates = chosen or find_templates(path, config.values)
        chat_adds_bos = False
    # A token with a role is special even where the files list it as an ordinary one.
    added = {token.content for token in backend.get_added_tokens_decoder().values()}
    known = [text for text in special_tokens.values() if backend.token_to_id(text) is not None]
    if unmarked := [text for text in known if text not in added]:
        backend.add_special_tokens(unmarked)
    return Tokenizer(backend, special_tokens, templates, chat_adds_bos)


def byte_tokenizer(size: int, chat_template: str | Path | None) -> Tokenizer:
    """For dummy weights that come without one: a token for each byte, and `<id>` for the rest."""
    tokens = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokens += [f"<{token}>" for token in range(len(tokens), size)]
    backend = Vocabulary(tokens, [Kind.NORMAL] * len(tokens), "gpt-2").backend()
    return Tokenizer(backend, {}, _chosen_template(chat_template) or {"default": PLAIN_TEMPLATE})


def _chosen_template(chat_template: str | Path | None) -> dict[str, str]:
    return {} if chat_template is None else {"default": template_text(chat_template)}


def _from_folder(folder: Path, config: Settings) -> tuple[tokenizers.Tokenizer, dict[str, str]]:
    if not has_tokenizer(folder):
        raise ModelError(
            f"{folder} has no {DEFINITION_FILE} or {MODEL_FILE}; "
            "name a folder that has one as tokenizer"
        )
    older = read_json_object(folder / "special_tokens_map.json", optional=True)
    special_tokens = {}
    for role, token in (*older.items(), *config.values.items()):
        text = token.get("content") if isinstance(token, dict) else token
        if role.endswith("_token") and isinstance(text, str):
            special_tokens[role] = text
    if (folder / DEFINITION_FILE).is_file():
        definition = read_text(folder / DEFINITION_FILE)
        with _blaming(folder / DEFINITION_FILE):
            return tokenizers.Tokenizer.from_str(definition), special_tokens
    vocabulary, defaults = from_sentencepiece.read_model(folder / MODEL_FILE)
    special_tokens = defaults | special_tokens
    with _blaming(f"the tokenizer in {folder}"):
        backend = from_sentencepiece.backend_of(vocabulary, folder, config, special_tokens)
    return backend, special_tokens


@contextmanager
def _blaming(source: object) -> Iterator[None]:
    try:
        yield
    except (ModelError, KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # The library raises plain exceptions, and Rust's panics.
        raise ModelError(f"{source} is damaged: {error}") from None
