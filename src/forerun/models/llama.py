"""Builds Llama 1 to 3, and the models of that architecture, such as SmolLM2 and TinyLlama."""

from collections.abc import Collection
from dataclasses import replace

from forerun.graph.graph import Graph
from forerun.model_config import Keys, ModelConfig
from forerun.models import gguf
from forerun.models.answers import HERMES
from forerun.models.blocks import Decoder, require_full_attention
from forerun.models.family import Family, Naming
from forerun.models.keys import DECODER, WITH_IMAGES
from forerun.models.rope import rotary_angles

LLAMA3_END_OF_TURN = 128009
DEFAULTS = {"max_position_embeddings": 2048}
BIASED = Keys(
    DECODER,
    read="attention_bias mlp_bias bias qkv_bias",  # those of `decoder`
)
KEYS = Keys(
    BIASED,
    WITH_IMAGES,
    read="layer_types scale_factor",  # SmolVLM has the last.
)


def decoder(config: ModelConfig, tensors: Collection[str]) -> Decoder:
    bias, mlp_bias = config.flag("attention_bias", False), config.flag("mlp_bias", False)
    config.refuse([] if bias else ["bias", "qkv_bias"])  # vLLM has these for InternLM.
    model = Decoder.read(config, tensors)
    return replace(model, qkv_bias=bias, output_bias=bias, mlp_bias=mlp_bias)


def build(config: ModelConfig, tensors: Collection[str]) -> Graph:
    model = decoder(config, tensors)
    require_full_attention(config, model.num_layers)
    return model.head(model.layers(model.embed(), rotary_angles(config, model.head_dim)))


def _is_llama3(file: gguf.Header) -> bool:
    tokens = file.metadata.get("tokenizer.ggml.tokens")
    return isinstance(tokens, list) and tokens[LLAMA3_END_OF_TURN:][:1] == ["<|eot_id|>"]


ANSWERS = replace(
    HERMES, syntaxes=HERMES.syntaxes[::-1], endings=("<|eom_id|>",), yields_to_hermes=True
)
# Mistral's and Mixtral's files are of this architecture too.
GGUF = gguf.Architecture(
    ("llama", "idefics3", "smolvlm", "mistral"),
    "mixtral",
    interleaves=True,
    has_frequency_tensors=True,
)
OLLAMA = [
    # The count is the width over the heads, even where a head has another size.
    gguf.Dialect(
        "llama", gguf.has(r"llama\.attention\.head_dim"), keys={"rope.dimension_count": None}
    ),
    gguf.Dialect(
        "llama",
        _is_llama3,
        values={gguf.PRE: gguf.instead_of("default", "llama-bpe")},
        defaults={gguf.PRE: "llama-bpe"},
    ),
]
SMOLVLM_NAMES = {
    r"^model\.text_model\.": "model.",
    r"\.self_attn\.out_proj\.": ".self_attn.o_proj.",
}

FAMILY = Family(
    {
        "LlamaForCausalLM": "llama",
        "Idefics3ForConditionalGeneration": "idefics3",
        "SmolVLMForConditionalGeneration": "smolvlm",
    },
    build,
    KEYS,
    DEFAULTS,
    Naming(SMOLVLM_NAMES),
    answer_formats={"<|python_tag|>": ANSWERS, "<|start_header_id|>ipython": ANSWERS},
    in_gguf={"llama": GGUF},
    in_ollama=OLLAMA,
)
