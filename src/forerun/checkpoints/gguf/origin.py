"""Tells which program wrote a GGUF file, since each leaves other things to the reader."""

from forerun.settings import ModelConfig

EXACT_TOKENIZER_KEY = "forerun.exact_tokenizer"
OLLAMA_GEMMA_KEYS = (
    "gemma3.mm.tokens_per_image",
    "gemma3.rope.global.freq_base",
    "gemma3.rope.local.freq_base",
)
USUAL_GEMMA_KEYS = ("gemma3.rope.freq_base", "gemma3.attention.layer_norm_rms_epsilon")


def has_exact_tokenizer(metadata: ModelConfig) -> bool:
    """Tells whether `forerun quantize` wrote the file's tokenizer, which then needs no guesses
    about BOS and ending tokens. Files of the first release are known by their opening keys.
    """
    opening = [
        "general.architecture",
        "general.file_type",
        "general.quantization_version",
        f"{metadata.get('general.architecture')}.vocab_size",
    ]
    return metadata.flag(EXACT_TOKENIZER_KEY, list(metadata.values)[: len(opening)] == opening)


def is_ollama_gemma(metadata: ModelConfig) -> bool:
    """Tells whether this is a Gemma 3 file from Ollama's converter, which has keys of its own
    and omits usual ones.
    """
    return metadata.get("general.architecture") == "gemma3" and (
        any(metadata.get(key) is not None for key in OLLAMA_GEMMA_KEYS)
        or any(metadata.get(key) is None for key in USUAL_GEMMA_KEYS)
    )
