"""Tells whether Forerun wrote a GGUF file, since other writers leave things to the reader."""

from forerun.model_config import ModelConfig

EXACT_TOKENIZER_KEY = "forerun.exact_tokenizer"


def has_exact_tokenizer(metadata: ModelConfig) -> bool:
    """Tells whether `forerun quantize` wrote the file's tokenizer, which then needs no guesses
    about BOS and ending tokens. Files of the first release are known by their opening keys.
    """
    opening = [f"general.{key}" for key in ("architecture", "file_type", "quantization_version")]
    opening.append(f"{metadata.get('general.architecture')}.vocab_size")
    return metadata.flag(EXACT_TOKENIZER_KEY, list(metadata.values)[: len(opening)] == opening)
