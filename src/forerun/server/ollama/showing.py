"""Describes a model as Ollama's /api/tags, /api/ps and /api/show do."""

import json
import math
import time

from forerun.capabilities import Capability
from forerun.chat.abilities import abilities_of
from forerun.checkpoints.stores.outline import Outline, outline_of
from forerun.runner.model import Model
from forerun.server.answer import Json
from forerun.server.ollama.answer import timestamp
from forerun.server.ollama.request import CENTURY
from forerun.text.infill import Infill
from forerun.text.tokenizer import Tokenizer

CAPABILITIES = {Capability.GENERATE: "completion", Capability.EMBED: "embedding"}
THINKING_MARKS = ("<think>", "[THINK]", "enable_thinking", "reasoning_effort", ".Think", "to=self")


def details(outline: Outline) -> Json:
    return {
        "parent_model": "",
        "format": outline.format,
        "family": outline.family,
        "families": [outline.family],
        "parameter_size": outline.parameters,
        "quantization_level": outline.quantization,
    }


def expiry(seconds: float) -> str:
    """Returns the time after so many seconds. Ollama's clients take a far one for never."""
    return timestamp(time.time() + (CENTURY if math.isinf(seconds) else seconds))


def shown(model: Model, tokenizer: Tokenizer, reads_images: bool, context: int) -> Json:
    """Returns the answer of /api/show. Apps learn from it what they may send."""
    own, template, infill = (
        model.modelfile,
        "".join(tokenizer.templates.values()),
        Infill(tokenizer),
    )
    generates = model.capability is Capability.GENERATE
    # A translated template has words of reasoning in any case.
    written = own.template if own and own.template and not own.has_renderer else template
    abilities = {
        CAPABILITIES.get(model.capability, "rerank"): True,
        "tools": generates and bool(template) and abilities_of(template).tools,
        "insert": generates and bool(infill.spelling),
        "vision": reads_images,
        "thinking": generates and any(mark in written for mark in THINKING_MARKS),
    }
    count = sum(weight.num_values for weight in model.graph.weights)
    outline = outline_of(model.checkpoint.path)
    outline = outline._replace(
        parameters=f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.0f}M",
        quantization=outline.quantization or model.format_name.upper(),
    )
    parameters = [
        f"{name:<30} {json.dumps(each, ensure_ascii=False)}"
        for name, value in (own.parameters if own else {}).items()
        for each in (value if isinstance(value, list) else [value])
    ]
    template = (own and own.template) or tokenizer.chat_template or "{{ .Prompt }}"
    if abilities["insert"] and ".Suffix" not in template:  # Continue looks for this word.
        template += "{# This model takes a .Suffix. #}"
    sizes = {"context_length": context, "embedding_length": model.hidden_size}
    sizes["block_count"] = model.config.size("num_hidden_layers")
    return {
        "modelfile": f"FROM {own.name if own else model.checkpoint.path.name}\n",
        "parameters": "\n".join(parameters),
        "template": template,
        **({"system": own.system, "messages": own.messages, "license": own.license} if own else {}),
        "details": details(outline),
        "model_info": {"general.architecture": outline.family, "general.parameter_count": count}
        | {f"{outline.family}.{name}": size for name, size in sizes.items()},
        "capabilities": [name for name, has in abilities.items() if has],
    }
