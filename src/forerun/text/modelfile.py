"""Chooses between a Modelfile's template and that of its GGUF file, as Ollama does."""

from forerun.checkpoints.stores.ollama import Modelfile
from forerun.errors import ModelError
from forerun.text.tokenizer import Tokenizer

# Each pair shows tools or reasoning in a Jinja template, and the same in a Go template.
MARKS = {"tools": ".Tools", "<think>": ".Think"}
HARMONY = "<|channel|>"  # Ollama's own code writes a part of gpt-oss's prompts.
BARE_TEMPLATE = "{{ .Prompt }}"


def take_template(tokenizer: Tokenizer, modelfile: Modelfile) -> None:
    """Gives the tokenizer the Modelfile's template, unless its own knows more."""
    from forerun.text.go_template import jinja_of

    own = "".join(tokenizer.templates.values())
    given = modelfile.template or ("" if own else BARE_TEMPLATE)
    knows_more = any(jinja in own and go not in given for jinja, go in MARKS.items())
    if not given or modelfile.has_renderer or knows_more or HARMONY in own:
        return
    try:
        tokenizer.templates = {"default": jinja_of(given)}
    except ValueError as error:
        raise ModelError(
            f"the template of {modelfile.name}: {error}. Give another as chat_template."
        ) from None
    tokenizer.chat_adds_bos = tokenizer.encode("")[:1] == [
        tokenizer.bos_token_id
    ]  # Go's have none.
