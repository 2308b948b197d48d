"""Encodes a text, or a pair of texts, through a chat template, as sentence-transformers does."""

from collections.abc import Sequence
from itertools import takewhile

from forerun.capabilities import IF_IT_FITS, Pooling
from forerun.errors import ModelError, ParameterError
from forerun.text.chat_template import render, select_template
from forerun.text.tokenizer import Tokenizer
from forerun.text.truncation import Framed, kept_part, too_long

# The library gives content as a list of parts to a template that has one of these.
SIGNS_OF_PARTS = ("content[0]", "message.content[", ".type", "'type'", '"type"')


class TextTemplate:
    """Renders one text as a user's message, or two with the roles query and document."""

    def __init__(self, tokenizer: Tokenizer, pooling: Pooling, count: int) -> None:
        options = dict(pooling.template_options or {})
        name = options.pop("chat_template", "default")
        if not isinstance(name, str) or name not in tokenizer.templates:
            raise ModelError(
                "this model's texts go through a chat template, but it has none that is named "
                f"{name!r:.80}; pass one as chat_template"
            )
        self.tokenizer = tokenizer
        self._template = select_template(tokenizer.templates, name, False)
        self._roles = ["user"] if count == 1 else ["query", "document"]
        self._system = [{"role": "system", "content": pooling.prefix}] if pooling.prefix else []
        self._opens_answer = bool(options.pop("add_generation_prompt", False))
        self._variables = tokenizer.special_tokens_map | options
        self._has_parts = pooling.message_format == "structured" or (
            pooling.message_format != "flat" and any(s in self._template for s in SIGNS_OF_PARTS)
        )
        plain = ["0"] * count
        for index, role in enumerate(self._roles):
            if self.rendered([*plain[:index], "1", *plain[index + 1 :]]) == self.rendered(plain):
                raise ModelError(f"the chat template leaves out a message with the role {role!r}")
        texts = (self.rendered([filler] * count) for filler in ("0", "1 2 3 4"))
        first, second = (tokenizer.encode(text, False) for text in texts)
        pairs = zip(reversed(first), reversed(second), strict=False)
        # These tokens follow any text, and a model that pools its last token needs them.
        self.ending = [token for token, _ in takewhile(lambda p: p[0] == p[1], pairs)][::-1]

    @classmethod
    def of(cls, tokenizer: Tokenizer, pooling: Pooling, count: int) -> "TextTemplate | None":
        """Returns the template for inputs of `count` texts, or None if they take none."""
        if pooling.message_format != IF_IT_FITS:
            return cls(tokenizer, pooling, count) if pooling.message_format else None
        try:
            return cls(tokenizer, pooling, count) if count == 2 else None
        except ValueError:  # It is absent, or is left over from the chat model that this one was.
            return None

    def rendered(self, texts: Sequence[str]) -> str:
        turns = [{"role": r, "content": text} for r, text in zip(self._roles, texts, strict=True)]
        return render(
            self._template,
            [*self._system, *turns],
            add_generation_prompt=self._opens_answer,
            content_format="openai" if self._has_parts else "string",
            variables=self._variables,
        )


class TemplateFramer:
    """Encodes inputs of at most `limit` tokens. Truncation keeps the template's ending."""

    def __init__(self, template: TextTemplate, limit: int, truncates: bool) -> None:
        self._template, self.limit, self.truncates = template, limit, truncates
        self.ending = template.ending
        if truncates and limit <= len(self.ending):
            raise ParameterError(f"{limit} tokens leave no room for text", "truncate_prompt_tokens")

    def __call__(self, texts: Sequence[str]) -> Framed:
        tokenizer, limit = self._template.tokenizer, self.limit
        tokens = kept_part(tokenizer, 2 * limit, self._template.rendered(texts))
        if len(tokens) > limit:
            if not self.truncates:
                raise too_long(f"{'at least ' * (len(tokens) > 2 * limit)}{len(tokens)}", limit)
            if tokenizer.truncation_side == "left":
                return Framed(tokens[-limit:], [])
            tokens = tokens[: limit - len(self.ending)] + self.ending
        return Framed(tokens, [])
