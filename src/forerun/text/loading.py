"""Finds a tokenizer in a folder or a GGUF file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import tokenizers
from tokenizers.processors import BertProcessing, RobertaProcessing

from forerun.checkpoints.gguf.origin import has_exact_tokenizer
from forerun.errors import ModelError, logger
from forerun.files import read_text
from forerun.model_config import LARGEST_SIZE, ModelConfig
from forerun.text import from_gguf, from_merges, from_sentencepiece
from forerun.text.chat_template import find_templates, template_text
from forerun.text.encoders import WORD_PIECES_FILE, word_pieces
from forerun.text.from_merges import MERGES_FILE, VOCABULARY_FILE
from forerun.text.from_sentencepiece import MODEL_FILE
from forerun.text.tokenizer import Tokenizer
from forerun.text.tokenizer_config import TokenizerConfig
from forerun.text.vocabulary import Kind, Vocabulary

DEFINITION_FILE = "tokenizer.json"
PLAIN_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"


def has_tokenizer(path: Path) -> bool:
    if path.is_file():
        return from_gguf.read_metadata(path).get("tokenizer.ggml.tokens") is not None
    names = DEFINITION_FILE, MODEL_FILE, MERGES_FILE, WORD_PIECES_FILE
    return any((path / name).is_file() for name in names)


def load_tokenizer(
    path: Path, chat_template: str | Path | None = None, metadata: ModelConfig | None = None
) -> Tokenizer:
    """Loads a tokenizer. `metadata` is that of a GGUF file, if it has been read already."""
    chosen = _chosen_template(chat_template)
    if path.is_file():
        metadata = metadata or from_gguf.read_metadata(path)
        with _blaming(f"the tokenizer in {path}"):
            backend, special_tokens, chat_adds_bos = _from_gguf(metadata)
        templates = chosen or from_gguf.read_templates(metadata)
        response_template: object = None
        length = metadata.get(f"{metadata.get('general.architecture')}.context_length")
        side = "right"
    else:
        config = TokenizerConfig(path)
        with _blaming(f"the tokenizer in {path}"):
            backend, special_tokens = _from_folder(config)
        templates = chosen or find_templates(path, config.settings.values)
        chat_adds_bos, response_template = False, config.settings.get("response_template")
        length = config.settings.get("model_max_length")
        side = config.settings.choice("truncation_side", ["left", "right"], "right")
    # A token with a role is special even where the files list it as an ordinary one.
    added = {token.content for token in backend.get_added_tokens_decoder().values()}
    known = [text for text in special_tokens.values() if backend.token_to_id(text) is not None]
    if unmarked := [text for text in known if text not in added]:
        backend.add_special_tokens(unmarked)
    limit = length if isinstance(length, int) and 0 < length <= LARGEST_SIZE else None
    tokenizer = Tokenizer(
        backend,
        special_tokens,
        templates,
        chat_adds_bos,
        model_max_length=limit,
        truncation_side=side,
    )
    tokenizer._response_template = response_template if isinstance(response_template, dict) else {}
    return tokenizer


def byte_tokenizer(size: int, chat_template: str | Path | None) -> Tokenizer:
    """Returns a tokenizer for dummy weights that come without one. It has a token for each byte,
    and `<id>` for the rest.
    """
    tokens = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokens += [f"<{token}>" for token in range(len(tokens), size)]
    backend = Vocabulary(tokens, [Kind.NORMAL] * len(tokens), "gpt-2").backend()
    return Tokenizer(backend, {}, _chosen_template(chat_template) or {"default": PLAIN_TEMPLATE})


def _chosen_template(chat_template: str | Path | None) -> dict[str, str]:
    return {} if chat_template is None else {"default": template_text(chat_template)}


def _from_gguf(metadata: ModelConfig) -> tuple[tokenizers.Tokenizer, dict[str, str], bool]:
    """Returns a file's tokenizer, its special tokens by role, and whether a chat must get a BOS."""
    architecture = metadata.get("general.architecture")
    is_bert = architecture in ("bert", "nomic-bert", "nomic-bert-moe", "modern-bert")
    if is_bert and str(metadata.get("tokenizer.ggml.model")) in from_gguf.ENCODER_MODELS:
        return *from_gguf.read_encoder_tokenizer(metadata), False
    vocabulary, roles = from_gguf.read_vocabulary(metadata)
    if vocabulary.splitting == "modern-bert" and "[MASK]" in vocabulary.tokens:  # No key says so.
        vocabulary.lstrip_tokens = {vocabulary.tokens.index("[MASK]")}
    backend = vocabulary.backend()
    if is_bert and vocabulary.prefix and vocabulary.suffix:
        ends = vocabulary.suffix[0], vocabulary.prefix[0]
        last, first = ((vocabulary.tokens[token], token) for token in ends)
        # RoBERTa puts two separators between the texts of a pair, and ModernBERT one.
        framing = RobertaProcessing if architecture == "bert" else BertProcessing
        backend.post_processor = framing(last, first)
    return backend, roles, bool(vocabulary.prefix) and not has_exact_tokenizer(metadata)


def _from_word_pieces(config: TokenizerConfig) -> tuple[tokenizers.Tokenizer, dict[str, str]]:
    tokens = read_text(config.folder / WORD_PIECES_FILE).removesuffix("\n").split("\n")
    roles = {f"{role}_token": f"[{role.upper()}]" for role in ("unk", "cls", "sep", "pad", "mask")}
    unknown, first, last = ((text, tokens.index(text)) for text in [*roles.values()][:3])
    lowercase = config.settings.flag("do_lower_case", True)
    strips = config.settings.flag("strip_accents", lowercase)
    return word_pieces(tokens, unknown, first, last, lowercase, strips), roles


def _from_folder(config: TokenizerConfig) -> tuple[tokenizers.Tokenizer, dict[str, str]]:
    """Returns a folder's tokenizer, and its special tokens by role."""
    folder = config.folder
    if not has_tokenizer(folder):
        raise ModelError(
            f"{folder} has no {DEFINITION_FILE} or {MODEL_FILE}, and no {VOCABULARY_FILE} with "
            f"{MERGES_FILE}; name a folder that has one as tokenizer"
        )
    if (folder / DEFINITION_FILE).is_file():
        return _from_definition(config)
    if (folder / WORD_PIECES_FILE).is_file() and not any(
        (folder / name).is_file() for name in (MODEL_FILE, MERGES_FILE)
    ):
        return _from_word_pieces(config)
    is_sentencepiece = (folder / MODEL_FILE).is_file() and not (
        (folder / MERGES_FILE).is_file() and config.class_name in from_merges.CLASSES
    )
    if is_sentencepiece:
        vocabulary, defaults = from_sentencepiece.read_model(folder / MODEL_FILE)
        backend = from_sentencepiece.backend_of(vocabulary, config)
    else:
        backend, defaults = from_merges.backend_of(config), {}
    # Some readers of these older files go by the stated ids and some do not, so a clash is refused.
    if misplaced := config.add_tokens(backend):
        raise ModelError(f"{folder}: {misplaced[0]}")
    roles = defaults | config.roles(backend)
    config.frame(backend, roles, bos=is_sentencepiece)
    return backend, roles


def _from_definition(config: TokenizerConfig) -> tuple[tokenizers.Tokenizer, dict[str, str]]:
    definition = read_text(config.folder / DEFINITION_FILE)
    with _blaming(config.folder / DEFINITION_FILE):
        backend = tokenizers.Tokenizer.from_str(definition)
    # Some byte-level tokenizers are labelled with Llama's class too.
    has_pieces = getattr(backend.model, "byte_fallback", False)
    is_told = config.settings.get("add_prefix_space") is not None
    if has_pieces and is_told and config.class_name == "LlamaTokenizer":
        from_sentencepiece.mark_spaces(backend, config.settings, adds_space=True)
    if misplaced := config.add_tokens(backend):
        logger.warning("%s: %s", config.folder, misplaced[0])
    return backend, config.roles(backend)


@contextmanager
def _blaming(source: object) -> Iterator[None]:
    try:
        yield
    except (ModelError, KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # The library raises plain exceptions, and Rust's panics.
        raise ModelError(f"{source} is damaged: {error}") from None
