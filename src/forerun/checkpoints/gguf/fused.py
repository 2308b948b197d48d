"""Presents a layer's fused Q, K and V, as `--fuse-qkv` writes them, as three tensors."""

from collections.abc import Iterator, Mapping

from forerun.checkpoints.gguf.header import Tensor
from forerun.models.gguf import Architecture


def with_qkv_apart(tensors: Mapping[str, Tensor], architecture: Architecture) -> dict[str, Tensor]:
    """Returns the tensors, with a view of each third in the place of a fused one."""
    apart = dict(tensors)
    for name in () if architecture.stacks_qkv else tensors:
        layer, is_fused, ending = name.partition(".attn_qkv.")
        # A recurrent layer has a tensor of this name too, but no attn_output.
        output = tensors.get(f"{layer}.attn_output.weight")
        names = [f"{layer}.attn_{part}.{ending}" for part in "qkv"]
        if is_fused and output and tensors.keys().isdisjoint(names):
            fused = apart.pop(name)
            if ending in ("weight", "bias"):
                queries = output.shape[-1] * (2 if architecture.gates_attention else 1)
                apart.update(zip(names, _thirds(fused, queries), strict=False))
            else:  # It is a scale of the whole matrix.
                apart.update(dict.fromkeys(names, fused))
    return apart


def _thirds(fused: Tensor, queries: int) -> Iterator[Tensor]:
    """Yields the parts. If the sizes do not add up, the check of their shapes will refuse them."""
    total, *columns = fused.shape
    if total <= queries or (not columns and fused.type.unit_values > 1):
        yield from [fused] * 3
        return
    row_bytes, keys = fused.size // total, (total - queries) // 2
    for begin, end in (0, queries), (queries, queries + keys), (queries + keys, total):
        offset, rows = fused.offset + begin * row_bytes, end - begin
        yield fused._replace(shape=(rows, *columns), offset=offset, size=rows * row_bytes)
