"""Writing models as GGUF files."""
