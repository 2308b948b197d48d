"""Turns a conversation into a request. Every front end takes this way, so all answer alike."""

from bisect import bisect_left
from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from itertools import takewhile

from forerun.capabilities import Capability
from forerun.chat.answering import AnswerPlan
from forerun.chat.conversation import Conversation
from forerun.chat.prompting import ChatRenderer, Rendered, final_text
from forerun.checkpoints.stores.ollama import Modelfile
from forerun.engine.inputs import CheckedParams, InputProcessor
from forerun.engine.request import Prompt, Request
from forerun.errors import ParameterError, PromptTooLongError
from forerun.graph.lora import Adapter
from forerun.text.escaping import unmarked
from forerun.text.tokenizer import Tokenizer


class ChatInputs:
    """Renders conversations, and plans their answers. Any thread may call it."""

    def __init__(
        self,
        inputs: InputProcessor,
        tokenizer: Tokenizer,
        splits_special_tokens: bool,
        modelfile: Modelfile | None,
    ) -> None:
        self._inputs, self._tokenizer, self._modelfile = inputs, tokenizer, modelfile
        self.renderer = ChatRenderer(tokenizer, splits_special_tokens, inputs.images.marker)

    def rendered(self, conversation: Conversation) -> Rendered:
        self._inputs.require(Capability.GENERATE)
        names = "add_generation_prompt", "continue_final_message", "chat_template_content_format"
        options = {name: getattr(conversation, name) for name in (*names, "chat_template", "tools")}
        variables = conversation.answer.template_variables() | conversation.variables
        messages = conversation.messages
        if self._modelfile and isinstance(messages, list | tuple) and messages:
            messages = self._modelfile.opened(list(messages), is_new=not conversation.context)
        return self.renderer.render(messages, **options | variables)

    def tokens(self, rendered: Rendered) -> list[int]:
        """Returns a prompt's ids, however many they are."""
        prompt = Prompt(None, rendered.encode(rendered.text))
        return self._inputs.with_images(prompt, rendered.images).tokens

    def prompt(self, conversation: Conversation, salt: str | None = None) -> Prompt:
        rendered = self.rendered(conversation)
        self._inputs.refuse_long_text(text := unmarked(rendered.text))
        tokens = rendered.encode(rendered.text)
        if conversation.context:
            tokens = self._after_context(conversation, tokens)
        prompt = Prompt(text, tokens, salt)
        return self._inputs.with_images(prompt, rendered.images)

    def request(
        self,
        conversation: Conversation,
        checked: CheckedParams,
        caller: Hashable = None,
        request_id: str | None = None,
        *,
        adapter: Adapter | None = None,
        salt: str | None = None,
        is_streamed: bool = False,
        wants_message: bool = True,
    ) -> Request:
        params, answer = checked.params, conversation.answer
        if params.structured_outputs and answer.structure:
            raise ParameterError(
                "response_format and structured_outputs cannot both be set", "response_format"
            )
        if conversation.may_shorten:
            prompt = self._shortened(conversation, salt, params.max_tokens)
        else:
            prompt = self.prompt(conversation, salt)
        prompt = prompt._replace(adapter=adapter)
        make = partial(self._inputs.request, prompt, checked, caller, request_id)
        if not params.detokenize:  # Reasoning and calls are found in the text.
            return make(is_streamed=is_streamed)
        if params.structured_outputs and not answer.must_call:  # Unlike a format, it bars calls.
            answer = replace(answer, structure=params.structured_outputs, functions=())
        style = self.renderer.style(conversation.chat_template, conversation.tools is not None)
        begun = final_text(conversation.messages) if conversation.continue_final_message else ""
        plan = AnswerPlan(self._tokenizer, style, answer, prompt.text or "", begun)
        return make(plan.rules(), is_streamed=is_streamed, plan=plan, wants_message=wants_message)

    def _after_context(self, conversation: Conversation, tokens: list[int]) -> list[int]:
        """Puts the tokens of an earlier exchange between a prompt's BOS and the rest of it."""
        tokenizer, context = (
            self._tokenizer,
            self._inputs.token_ids("context", conversation.context),
        )
        has_bos = tokenizer.chat_adds_bos or tokens[:1] == tokenizer.encode("")[:1]
        bos = tokens[:has_bos]
        context = context[context[:1] == bos :]
        room = self._inputs.max_model_len * 3 // 4 - len(tokens)
        if conversation.may_shorten and len(context) > room:
            context = context[len(context) - room // 2 :]  # The next turns then need no cut.
        return bos + context + tokens[has_bos:]

    def _shortened(
        self, conversation: Conversation, salt: str | None, max_tokens: int | None
    ) -> Prompt:
        """Returns the prompt of as many of the latest messages as fit, and at least of the last.

        The instructions at the start stay, and a result goes only with its call. The answer gets
        room for its limit, up to half of the context, or else an eighth of the context.
        """
        messages, context = conversation.messages, self._inputs.max_model_len
        most_tokens = context - min(max_tokens or context // 8, context // 2)
        head = list(takewhile(lambda each: each["role"] in ("system", "developer"), messages))
        later = range(len(head) + 1, len(messages))
        starts = [len(head), *(index for index in later if messages[index]["role"] != "tool")]
        fitting: dict[int, Prompt] = {}

        def prompt_from(start: int) -> Prompt:
            return self.prompt(replace(conversation, messages=head + messages[start:]), salt)

        def fits(start: int) -> bool:
            try:
                prompt = prompt_from(start)
            except PromptTooLongError:
                return False
            if len(prompt.tokens) <= most_tokens:
                fitting[start] = prompt
            return start in fitting

        first = 0 if fits(starts[0]) else bisect_left(starts, True, 1, key=fits)
        start = starts[min(first, len(starts) - 1)]
        return fitting.get(start) or prompt_from(start)
