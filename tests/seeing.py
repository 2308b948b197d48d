"""Tiny random models that read images, and what transformers makes of a prompt for one."""

import base64
import copy
import io
import json

import numpy as np
import tiny
import torch
import transformers
from PIL import Image

VISION = {"hidden_size": 40, "intermediate_size": 53, "patch_size": 4}
LAYERS = {"num_hidden_layers": 2, "num_attention_heads": 2}
QWEN_MARKS = {
    "image_token_id": "<|image_pad|>",
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
}
MARKS = {
    "idefics3": {"image_token_id": "<image>", "a": "<fake_token_around_image>"},
    **dict.fromkeys(("qwen3_5", "qwen4_exp", "qwen3_vl", "qwen3_vl_moe"), QWEN_MARKS),
    "gemma4": {
        "image_token_id": "<|image|>",
        "boi_token_id": "<|image>",
        "eoi_token_id": "<image|>",
    },
}
GEMMA_VISION = VISION | LAYERS | {"num_key_value_heads": 2, "head_dim": 12}
GEMMA_VISION |= {"position_embedding_size": 64}
GEMMA_PROCESSOR = "Gemma4ImageProcessorPil", {"patch_size": 4, "max_soft_tokens": 70}
MROPE = tiny.rope("default", mrope_section=[3, 2, 1], partial_rotary_factor=0.5)
QWEN_VISION = VISION | {"num_heads": 2, "out_hidden_size": 72, "num_position_embeddings": 49}
QWEN_PIXELS = {"min_pixels": 1024, "max_pixels": 4096}
QWEN_PROCESSOR = "Qwen2VLImageProcessorPil", {"patch_size": 4, **QWEN_PIXELS}
# Each has its model type, its text and vision settings, and its image processor.
FAMILIES = {
    "smolvlm": (
        "idefics3",
        {"kind": "llama"},
        VISION | LAYERS | {"image_size": 32},
        (
            "Idefics3ImageProcessorPil",
            {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}},
        ),
    ),
    "qwen3_5": ("qwen3_5", tiny.QWEN3_5 | MROPE, QWEN_VISION | {"depth": 2}, QWEN_PROCESSOR),
    "qwen4": (
        "qwen4_exp",
        tiny.FLASH_NEXT | MROPE | {"indexer_n_heads": 24},  # So many leave no tie at zero.
        QWEN_VISION | {"depth": 2, "out_hidden_size": 80},
        QWEN_PROCESSOR,
    ),
    "deepstack": (
        "qwen3_vl",
        {"kind": "qwen3_vl_text", "num_hidden_layers": 4}
        | tiny.rope("default", mrope_section=[5, 3, 2], mrope_interleaved=True),
        QWEN_VISION | {"depth": 4, "deepstack_visual_indexes": [0, 1, 2]},
        QWEN_PROCESSOR,
    ),
    # Its mergers are out of order, one reads the last block, and one feeds the last layer's result.
    "deepstack moe": (
        "qwen3_vl_moe",
        {"kind": "qwen3_vl_moe_text", **tiny.QWEN_EXPERTS}
        | {"rope_parameters": tiny.YARN["rope_parameters"] | {"mrope_section": [4, 3, 3]}},
        QWEN_VISION | {"depth": 3, "deepstack_visual_indexes": [2, 0]},
        QWEN_PROCESSOR,
    ),
    "gemma4 small": (
        "gemma4",
        tiny.HYBRID_FAMILIES["gemma4 small"] | {"pad_token_id": 0},
        GEMMA_VISION | {"use_clipped_linears": True},
        GEMMA_PROCESSOR,
    ),
    "gemma4 dense": (
        "gemma4",
        tiny.GEMMA4 | {"use_bidirectional_attention": "vision", "pad_token_id": 0},
        GEMMA_VISION | {"standardize": True},
        GEMMA_PROCESSOR,
    ),
}
TEMPLATE = """{{ bos_token }}{% for m in messages %}[{{ m.role }}] {% if m.content is string %}\
{{ m.content }}{% else %}{% for part in m.content %}{{ part.text or 'MARKER' }}{% endfor %}\
{% endif %}{{ eos_token }}{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"""


def marker_of(kind):
    image, *others = MARKS[kind].values()
    return others[0] + image + others[1] if kind.startswith("qwen") else image


def make_checkpoint(folder, name):
    tiny.needs_new_transformers()
    kind, text, vision, (processor, settings) = copy.deepcopy(FAMILIES[name])
    tokenizer = tiny.byte_tokenizer(tiny.SIZES["vocab_size"] - 3)
    tokenizer.add_special_tokens(list(MARKS[kind].values()))
    ids = {key: tokenizer.token_to_id(text) for key, text in MARKS[kind].items()}
    text = {"model_type": text.pop("kind")} | tiny.SIZES | text
    config = transformers.AutoConfig.for_model(kind, text_config=text, vision_config=vision, **ids)
    model = tiny.randomize(transformers.AutoModelForImageTextToText.from_config(config), 0)
    with torch.no_grad():
        for key, buffer in model.named_buffers():
            if key.endswith(("_min", "_max")) and "v_proj" not in key:  # Those stay infinite.
                buffer.fill_(1.5 if key.endswith("max") else -1.2)
            elif key.endswith("std_scale"):
                buffer.copy_(torch.linspace(0.5, 2, len(buffer)))
        for key, parameter in model.named_parameters():
            is_norm = key.endswith(("norm1.weight", "norm2.weight", "merger.norm.weight"))
            parameter += is_norm and kind == "qwen3_5"
    model.save_pretrained(folder)
    getattr(transformers, processor)(**settings).save_pretrained(folder)
    tiny.save_tokenizer(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TEMPLATE.replace("MARKER", marker_of(kind)))
    return folder


def picture(width=50, height=37, seed=0):
    coarse = np.random.default_rng(seed).integers(0, 256, (5, 6, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BILINEAR)


def saved(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def asking(*parts):
    content = [
        {"type": "text", "text": each}
        if isinstance(each, str)
        else {"type": "image_pil", "image_pil": each}
        for each in parts
    ]
    return [{"role": "user", "content": content}]


def encoded(encoder, pixels):
    """Returns the rows that a VisionRunner makes of a piece."""
    encoding = encoder.begin(pixels)
    try:
        while True:
            next(encoding)
    except StopIteration as end:
        return end.value


def reference_rows(folder, name, tokens, images):
    """Returns transformers' logprobs, as [position, token]."""
    options = {"dtype": torch.float32, "experts_implementation": "eager"}  # for any sizes
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, **options)
    processor = getattr(transformers, FAMILIES[name][3][0]).from_pretrained(folder)
    inputs = dict(processor([images] if name == "smolvlm" else images, return_tensors="pt"))
    inputs.pop("num_soft_tokens_per_image", None)
    ids = torch.tensor([tokens])
    if name != "smolvlm":
        wanted = json.loads((folder / "config.json").read_text())["image_token_id"]
        inputs["mm_token_type_ids"] = (ids == wanted).int()
    with torch.inference_mode():
        logits = model(input_ids=ids, **inputs).logits[0]
    return logits.log_softmax(-1).numpy()


def reference_logprobs(folder, name, tokens, images):
    """Returns transformers' logprob of each token but the first."""
    return reference_rows(folder, name, tokens, images)[range(len(tokens) - 1), tokens[1:]]


def logprobs_of(result):
    scored = [*result.prompt_logprobs[1:], *result.outputs[0].logprobs]
    tokens = result.prompt_token_ids + result.outputs[0].token_ids
    pairs = zip(scored, tokens[1:], strict=True)
    return tokens, np.array([each[token].logprob for each, token in pairs])
