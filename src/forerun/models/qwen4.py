"""Builds Qwen4 and Qwen3.8-Flash-Next.

They are Qwen3.5 with several residual streams and sparse attention. The mixtures of experts also
add embeddings of each token's n-grams, before some layers.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace

from forerun.errors import ModelError
from forerun.graph.caches import KvCache
from forerun.graph.graph import Graph
from forerun.graph.op import Op
from forerun.graph.ops.attention import ChooseBlocks, StorePooled
from forerun.graph.ops.elementwise import Activate, Add, Scale
from forerun.graph.ops.norm import GroupRmsNorm
from forerun.graph.ops.recurrent import Convolve
from forerun.graph.ops.rope import Rope
from forerun.graph.ops.rows import NgramRows
from forerun.graph.ops.streams import Agreement, MixStreams, Repeat, Spread
from forerun.graph.weights import Weight
from forerun.layout import MAX_CHOSEN, MAX_CONVOLVED_ROWS, MAX_HEAD_DIM, MAX_NGRAM, Activation
from forerun.model_config import Keys, ModelConfig
from forerun.models import blocks, gguf, qwen3_5
from forerun.models.blocks import Decoder, Sublayer, linear
from forerun.models.family import Family

DEFAULTS = qwen3_5.DEFAULTS | {
    "num_key_value_heads": 2,
    "partial_rotary_factor": 1,
    "hc_count": 4,
    "hc_lowrank": 320,
    "indexer_head_dim": 256,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
    "ple_conv_kernel_size": 4,
    "ngram_size": 3,
    "heads_per_ngram": 8,
    "num_experts_per_tok": 10,
}
KEYS = Keys(
    qwen3_5.KEYS,
    read="""hc_count hc_lowrank indexer_n_heads indexer_head_dim indexer_budget
    indexer_compress_ratio ple_layer_ids ple_embed_dim ple_conv_kernel_size ngram_size
    heads_per_ngram norm_topk_prob""",
    # The first four only say how the stored hashes and their table were made.
    harmless="""seed ngram_vocab_size_base make_ngram_vocab_size_divisible_by split_ngram_parts
    number_of_conv_states mtp num_mtp_layers mtp_layer_types""",
    only={"indexer_kv_heads": [1]},
)
VECTOR = 16  # A stream and an indexer's head must be whole vectors of so many values.


def _whole_vectors(config: ModelConfig, key: str, size: int) -> int:
    if size % VECTOR:
        raise config.error(f"{key}={size} is not supported, since it is no multiple of {VECTOR}")
    return size


@dataclass(frozen=True)
class Streams:
    """Builds the mixing of several residual streams, which takes the place of a decoder's norms."""

    model: Decoder
    count: int
    rank: int  # of the matrices that give the gates of a mix

    def normed(self, x: Op, name: str) -> Op:
        weight = Weight(f"{name}.weight", (x.width,), zero_centered=True)
        return GroupRmsNorm(x, weight, self.model.epsilon, self.model.width)

    def mixed(self, normed: Op, name: str) -> Op:
        low = Scale(linear(normed, f"{name}.input_mix_weight_down", self.rank), 1 / self.count)
        gates = linear(Activate(low, Activation.SILU), f"{name}.input_mix_weight_up", normed.width)
        return MixStreams(normed, gates, self.count)

    def through(self, x: Op, layer: int, part: str, sublayer: Sublayer) -> Op:
        """Returns the streams after one part of a layer."""
        name = f"model.layers.{layer}.{part}_hyper_connection"
        normed = self.normed(x, f"{name}.hc_norm")
        gates = blocks.sensitive_linear(normed, f"{name}.block_inject_weight", self.count)
        result = sublayer(self.model, self.mixed(normed, name), layer)
        return Spread(result, Scale(gates, 1 / self.count), 2.0, x)

    def final(self, x: Op) -> Op:
        name = "model.hyper_connection_mixer"
        return self.mixed(self.normed(x, f"{name}.hc_norm"), name)


class SparseAttention:
    """Builds attention over the blocks of positions that a small attention of its own chooses."""

    def __init__(self, config: ModelConfig, angles: Op, default_heads: int | None) -> None:
        self._heads = config.size("indexer_n_heads", default_heads, most=4096)
        size = config.size("indexer_head_dim", least=angles.width, most=MAX_HEAD_DIM)
        self._size = _whole_vectors(config, "indexer_head_dim", size)
        self._block = block = int(config.choice("indexer_compress_ratio", [2, 4, 8], None))
        budget = config.size("indexer_budget", most=block * MAX_CHOSEN)
        if budget % block:
            raise config.error(f"indexer_budget={budget} is not whole blocks of {block}")
        self._count, self._is_apart = budget // block, config.flag("indexer_is_apart", False)
        # A block's key turns as its first position does, and is stored by its last.
        delay = (1.0, *[0.0] * (block - 1))
        self._angles, self._first_angles = angles, Convolve(angles, delay * angles.width)

    def __call__(self, model: Decoder, x: Op, layer: int) -> Op:
        name, size = f"model.layers.{layer}.self_attn.indexer", self._size
        if self._is_apart:
            queries = linear(x, f"{name}.q_proj", self._heads * size)
            keys = linear(x, f"{name}.k_proj", size)
        else:
            widths = [self._heads * size, size]
            queries, keys = blocks.stacked_linears(x, f"{name}.index_qk_proj", widths)
        queries = Rope(model.norm(queries, f"{name}.q_layernorm", size), self._angles, size)
        means = Convolve(keys, (1 / self._block,) * (self._block * size))
        keys = Rope(model.norm(means, f"{name}.k_layernorm"), self._first_angles, size)
        stored = StorePooled(keys, KvCache(layer, 1, size, pooling=self._block))
        chosen = ChooseBlocks(queries, stored, self._count)
        return model.attention(x, layer, self._angles, 0, chosen=chosen)


def _ngram_layers(config: ModelConfig, count: int) -> list[int]:
    listed = config.get("ple_layer_ids", [])
    if not isinstance(listed, list) or not all(each in range(1, count + 1) for each in listed):
        raise config.error(f"ple_layer_ids must list layers from 1 to {count}, got {listed!r:.80}")
    return [each - 1 for each in listed]


def _filler(config: ModelConfig) -> int:
    """Returns the token that no n-gram crosses, which is the text model's first for an ending."""
    of_text = config.section("text_config").get("eos_token_id", config.get("eos_token_id"))
    endings = config.get("ngram_filler", of_text)
    first = next(iter(endings), None) if isinstance(endings, list) else endings
    return config.changed(eos_token_id=first).size("eos_token_id", least=0)


def _with_ngrams(config: ModelConfig, streams: Streams, x: Op, layer: int) -> Op:
    """Adds a value from the n-gram table to each stream, as far as its key agrees with that."""
    name, model = f"model.layers.{layer}.ple", streams.model
    longest = config.size("ngram_size", least=2, most=MAX_NGRAM)
    heads = config.size("heads_per_ngram", most=64)
    width = config.size("ple_embed_dim", model.width)
    if width % (heads * (longest - 1)):
        raise config.error(f"ple_embed_dim={width} does not divide among the n-grams' heads")
    taps = config.size("ple_conv_kernel_size", most=(MAX_CONVOLVED_ROWS - 1) // longest + 1)
    rows = NgramRows(f"{name}.ple_embedding", width, longest, heads, _filler(config))
    keys = streams.normed(linear(rows, f"{name}.key_proj", x.width), f"{name}.norm_key")
    gates = Agreement(
        keys, streams.normed(x, f"{name}.norm_query"), streams.count, model.width**-0.5
    )
    values = Spread(linear(rows, f"{name}.value_proj", model.width), gates)
    weight = Weight(f"{name}.conv1d.weight", (x.width * taps,), run=taps)
    local = Convolve(
        streams.normed(values, f"{name}.norm_conv"), weight, None, Activation.SILU, longest
    )
    return Add(x, Add(values, local))


def build(config: ModelConfig, tensors: Collection[str]) -> Graph:
    model, angles, experts = qwen3_5.decoder(config, tensors)
    _whole_vectors(config, "hidden_size", model.width)
    streams = Streams(model, config.size("hc_count", least=2, most=16), config.size("hc_lowrank"))
    mlp: Sublayer = Decoder.mlp
    if experts:
        mlp = replace(experts, normalizes=config.flag("norm_topk_prob", True))
    recurrent = qwen3_5.recurrent_layers(config, model.num_layers, "indexed_attention")
    mixers = dict.fromkeys(recurrent, qwen3_5.delta_net(config))
    attention = SparseAttention(config, angles, 4 if experts else 16)
    with_ngrams = _ngram_layers(config, model.num_layers)
    residuals = [model.embed()]  # An image's rows take the place of this one's.
    x: Op = Repeat(residuals[0], streams.count)
    for layer in range(model.num_layers):
        x = _with_ngrams(config, streams, x, layer) if layer in with_ngrams else x
        x = streams.through(x, layer, "attn", mixers.get(layer, attention))
        residuals.append(x := streams.through(x, layer, "mlp", mlp))
    return model.head(residuals, final=streams.final)


def _from_gguf(file: gguf.Stored) -> gguf.Values:
    own, values = file.own, qwen3_5.GGUF.read(file)
    ratios = {str(each): each for each in file.by_layer("attention.compress_ratios") if each}
    if len(ratios) != 1:
        raise own.error(
            f"{own.prefix}attention.compress_ratios must give one size of block, and gives "
            f"{len(ratios)}. Use another conversion of the model."
        )
    values["indexer_compress_ratio"] = ratios.popitem()[1]
    match own.get("ple.layers", []):
        case []:
            return values
        case [int(layer)]:
            heads = own.size("ple.heads_per_ngram") * (own.size("ple.ngram_size") - 1)
            return values | {
                "ple_layer_ids": [layer + 1],
                "ple_embed_dim": heads * own.size("embedding_length_per_layer_input"),
                "ngram_filler": own.size("ple.eos_token_id", least=0),
            }
    raise own.error(f"{own.prefix}ple.layers must list one layer")


def _not_written(model: gguf.Built) -> gguf.Values:
    raise ModelError("Forerun does not write Qwen4's GGUF files. Use llama.cpp's converter.")


_MIX = {"hc_norm": "norm", "input_mix_weight_down": "down", "input_mix_weight_up": "up"}
_INDEXER = {
    "q_proj": "q_proj",
    "k_proj": "k_proj",
    "q_layernorm": "q_norm",
    "k_layernorm": "k_norm",
}
GGUF = qwen3_5.GGUF_WITH_EXPERTS._replace(
    model_types=("qwen4_exp",),
    expert_type="qwen4_exp_text",
    tensors={
        **qwen3_5.GGUF.tensors,
        **{
            f"{part}_hyper_connection.{ours}": f"hc_{their_part}_{theirs}"
            for part, their_part in (("attn", "attn"), ("mlp", "ffn"))
            for ours, theirs in (_MIX | {"block_inject_weight": "inject"}).items()
        },
        **{f"model.hyper_connection_mixer.{a}": f"output_hc_{b}" for a, b in _MIX.items()},
        **{f"self_attn.indexer.{ours}": f"indexer.{theirs}" for ours, theirs in _INDEXER.items()},
        **{f"ple.{part}_proj": f"ple_{part}" for part in ("key", "value")},
        **{
            f"ple.{part}": f"ple_{part}"
            for part in ("norm_key", "norm_query", "norm_conv", "conv1d")
        },
        "model.ngram_embedding": "per_layer_token_embd",
    },
    sizes={
        **qwen3_5.GGUF.sizes,
        "hyper_connection.count": "hc_count",
        "hyper_connection.low_rank": "hc_lowrank",
        "attention.indexer.head_count": "indexer_n_heads",
        "attention.indexer.key_length": "indexer_head_dim",
        "attention.indexer.top_k": "indexer_budget",
        "ple.ngram_size": "ngram_size",
        "ple.heads_per_ngram": "heads_per_ngram",
        "ple.conv_kernel": "ple_conv_kernel_size",
        "ple.image_token_id": "image_token_id",
    },
    settings={**qwen3_5.GGUF.settings, "output_gate_type": "sigmoid", "indexer_is_apart": True},
    read=_from_gguf,
    read_keys=f"""{qwen3_5.GGUF.read_keys} attention.compress_ratios ple.layers ple.eos_token_id
    ple.layer_multipliers ple.head_offsets ple.head_vocab_sizes embedding_length_per_layer_input""",
    write=_not_written,
)

FAMILY = Family(
    {
        f"{stem}{head}": kind + ending
        for stem, kind in (("Qwen4", "qwen4"), ("Qwen4Exp", "qwen4_exp"), ("Qwen4Moe", "qwen4_moe"))
        for head, ending in (("ForCausalLM", "_text"), ("ForConditionalGeneration", ""))
    },
    build,
    KEYS,
    DEFAULTS,
    in_gguf={"qwen4exp": GGUF},
)
