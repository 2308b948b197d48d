"""Tiny random drafters, made and run by the packages that define them."""

import copy
import json
import sys
from unittest import mock

import numpy as np
import pytest
import safetensors.torch
import tiny
import torch
import transformers
from transformers import modeling_layers

from forerun import LLM

VOCABULARY, WIDTH = tiny.SIZES["vocab_size"], tiny.SIZES["hidden_size"]
MASK = 7
QWEN_NAMES = {
    "eh_proj": "fc",
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "post_norm": "norm",
    "mtp_block": "layers.0",
}


def speculators():
    sys.modules.setdefault("speculators.train.data", mock.Mock())  # It imports much, for training.
    with mock.patch("torch.compile", lambda function=None, **_: function or (lambda each: each)):
        return pytest.importorskip("speculators.models")


def add_tensors(folder, tensors):
    path = folder / "model.safetensors"
    known = safetensors.torch.load_file(path) if path.exists() else {}
    added = {name: each.detach().clone().contiguous() for name, each in tensors.items()}
    safetensors.torch.save_file(known | added, path, {"format": "pt"})


def save(folder, tensors, config):
    folder.mkdir(exist_ok=True)
    add_tensors(folder, tensors)
    (folder / "config.json").write_text(json.dumps(config))


def layer_config(kind, **settings):
    return transformers.AutoConfig.for_model(kind, **copy.deepcopy(tiny.SIZES | settings))


def states_of(target, tokens):
    """The input of each layer and the last hidden state, as [token, feature]."""
    result = target(torch.tensor([tokens]), output_hidden_states=True, use_cache=False)
    return [each[0] for each in result.hidden_states]


class Reference:
    """`logits(tokens, draft)` gives those for each token of a draft that follows the tokens."""

    ids = torch.arange(VOCABULARY)

    def __init__(self, target):
        self.target = tiny.reference_model(target)


class Chain(Reference):
    def logits(self, tokens, draft):
        states, found = self.first_states(tokens[:-1]), []
        for count in range(len(draft)):
            logits, following = self.run([*tokens[1:], *draft[:count]], states)
            states = torch.cat([states, following[-1:]])
            found.append(logits[-1])
        return found


class QwenMtp(Chain):
    def __init__(self, target):
        """Adds the layer to the target's folder. transformers loads it from there."""
        tiny.needs_new_transformers()
        super().__init__(target)
        config = self.target.config
        config.num_mtp_layers, config.mtp_layer_types = 1, ["full_attention"]
        layer, tensors = modeling_layers.MtpModel(self.target, 1).layers[0], {}
        for name, tensor in tiny.randomize(layer, 1).state_dict().items():
            module, _, rest = name.partition(".")
            tensors[f"mtp.{QWEN_NAMES[module]}.{rest}"] = tensor - int("norm" in name)
        add_tensors(target, tensors)
        self.model = modeling_layers.MtpModel.from_pretrained(self.target).eval()

    def first_states(self, tokens):
        return states_of(self.target, tokens)[-1]

    def run(self, tokens, states):
        places = torch.arange(len(tokens))[None]
        out = self.model.forward_layer(0, states[None], places, None, torch.tensor([tokens]))[0]
        return self.target.lm_head(out), out


class NemotronMtp(QwenMtp):
    """Its two blocks are a model of transformers' own, of the pattern *E."""

    def __init__(self, target, settings):
        Chain.__init__(self, target)
        own = settings | {"hybrid_override_pattern": "*E", "num_hidden_layers": 2}
        folder = tiny.make_checkpoint(target.parent / "blocks", **own, seed=1)
        self.blocks = tiny.reference_model(folder).model
        self.norms, self.joint = 1 + torch.randn(2, WIDTH) / 5, torch.randn(WIDTH, 2 * WIDTH) / 8
        saved = safetensors.torch.load_file(folder / "model.safetensors")
        tensors = {f"mtp.{n.partition('.')[2]}": t for n, t in saved.items() if ".layers." in n}
        tensors["mtp.layers.1.final_layernorm.weight"] = self.blocks.norm_f.weight
        parts = zip(("enorm", "hnorm", "eh_proj"), (*self.norms, self.joint), strict=True)
        add_tensors(target, tensors | {f"mtp.layers.0.{n}.weight": t for n, t in parts})

    def run(self, tokens, states):
        both = zip((self.target.model.embeddings.weight[tokens], states), self.norms, strict=True)
        x = torch.cat([torch.rms_norm(x, [WIDTH], weight, 1e-5) for x, weight in both], 1)
        out = self.blocks(inputs_embeds=(x @ self.joint.T)[None], use_cache=False)[0][0]
        return self.target.lm_head(out), out


def with_short_head(model):
    """Gives a model of `speculators` random weights, and a head for some tokens."""
    tiny.randomize(model, 2)
    ids = torch.arange(VOCABULARY)
    if model.d2t is not None:
        ids = torch.randperm(VOCABULARY)[: len(model.d2t)].sort().values
        model.d2t.copy_(ids - torch.arange(len(ids)))
    tensors = {n: t for n, t in model.state_dict().items() if "verifier" not in n}
    return ids, tensors


class Eagle3(Chain):
    def __init__(self, target, folder, layers=(0, 1, 1), kind="llama", own=None, **settings):
        """With `own`, it has SpecForge's layout, and the target's embedding."""
        super().__init__(target)
        sizes = {"num_hidden_layers": 1, "attn_implementation": "eager"} | settings.pop("sizes", {})
        config = speculators().Eagle3SpeculatorConfig(
            transformer_layer_config=layer_config(kind, **sizes),
            eagle_aux_hidden_state_layer_ids=list(layers),
            **{"draft_vocab_size": 200} | settings,
        )
        self.model, self.layers = speculators().Eagle3DraftModel(config).eval(), layers
        self.ids, tensors = with_short_head(self.model)
        saved = config.to_dict()
        if own is not None:
            self.model.embed_tokens = self.target.get_input_embeddings()
            tensors = {n.replace("layers.0", "midlayer"): t for n, t in tensors.items()}
            del tensors["embed_tokens.weight"]
            saved = saved["transformer_layer_config"] | {"draft_vocab_size": len(self.ids)} | own
            saved["architectures"] = ["LlamaForCausalLMEagle3"]
        save(folder, tensors, saved)

    def logits(self, tokens, draft):
        """The package unrolls a draft from every position, and that from the last is wanted."""
        states, found = states_of(self.target, tokens[:-1]), []
        states = torch.cat([states[layer] for layer in self.layers], 1)
        states = torch.nn.functional.pad(states, (0, 0, 0, len(draft)))[None]
        ids = torch.tensor([[*tokens[1:], *draft]])
        with self.model.lm_head.register_forward_hook(lambda *call: found.append(call[2][0])):
            self.model(states, ids, torch.zeros_like(ids), ttt_steps=len(draft))
        return [each[len(tokens) - 2] for each in found]


class DFlash(Reference):
    def __init__(self, target, folder, layers=(0,), **settings):
        super().__init__(target)
        depth = self.target.config.num_hidden_layers
        own = {"mask_token_id": MASK, "target_layer_ids": list(layers)}
        config = layer_config("qwen3", block_size=6, num_target_layers=depth, **settings)
        config.dflash_config, config.architectures = own, ["DFlashDraftModel"]
        self.model = pytest.importorskip("dflash").DFlashDraftModel(config).eval()
        save(folder, tiny.randomize(self.model, 3).state_dict(), config.to_dict())

    def logits(self, tokens, draft):
        states = states_of(self.target, tokens[:-1])
        context = torch.cat([states[layer + 1] for layer in self.model.target_layer_ids], 1)
        block = self.target.get_input_embeddings().weight[[tokens[-1], *[MASK] * 5]]
        places = torch.arange(len(context) + len(block))[None]
        hidden = self.model(places, noise_embedding=block[None], target_hidden=context[None])
        return self.model.compute_logits(hidden[0, 1:], self.target.lm_head)[: len(draft)]


class DSpark(Reference):
    def __init__(self, target, folder, layers=(0, 1), **settings):
        super().__init__(target)
        config = speculators().DSparkSpeculatorConfig(
            transformer_layer_config=layer_config("qwen3", attn_implementation="eager"),
            aux_hidden_state_layer_ids=list(layers),
            **{"draft_vocab_size": 200, "block_size": 5, "markov_rank": 24} | settings,
            mask_token_id=MASK,
        )
        self.model, self.layers = speculators().DSparkDraftModel(config).eval(), layers
        self.ids, tensors = with_short_head(self.model)
        save(folder, tensors, config.to_dict())

    def logits(self, tokens, draft):
        """The package runs one block as it does in training, and its loss is left out."""
        text = [*tokens, *draft, *[0] * 8]
        states, ids = states_of(self.target, text), torch.tensor([text])
        context = torch.cat([states[layer] for layer in self.layers], 1)[None]
        anchors = torch.zeros_like(ids)
        anchors[0, len(tokens) - 1] = 1
        with mock.patch("speculators.models.dspark.core.compute_metrics") as loss:
            loss.return_value = None, None
            self.model(context, ids, anchors, states[-1][None], ids * 0, max_anchors=1)
        logits, _, confidences = loss.call_args.args[:3]
        first = int(not self.model.config.sample_from_anchor)
        self.confidences = confidences[0, first:].sigmoid()[: len(draft)].tolist()
        return logits[0, first:][: len(draft)]


NEMOTRON = tiny.HYBRID_FAMILIES["nemotron_h moe"]
# transformers takes an MTP layer's kind of norm from the last layer.
LAST = {"layer_types": ["linear_attention", "linear_attention", "full_attention"]}
DEEP = {"num_hidden_layers": 7}
SLIDING = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}
FORGE = {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 1, 0]}}
# Each has its target's settings, and makes its reference from the two folders.
KINDS = {
    "mtp": (tiny.QWEN3_5 | LAST, lambda target, _: QwenMtp(target)),
    "mtp experts": (tiny.HYBRID_FAMILIES["qwen3_5_moe"] | LAST, lambda to, _: QwenMtp(to)),
    "mtp next": (
        tiny.HYBRID_FAMILIES["qwen3_5_moe"] | LAST | {"kind": "qwen3_next"},
        lambda target, _: QwenMtp(target),
    ),
    "mtp nemotron": (NEMOTRON, lambda target, _: NemotronMtp(target, NEMOTRON)),
    "eagle3": ({}, lambda *at: Eagle3(*at, norm_before_residual=True, fc_norm=True)),
    "eagle3 deep": (
        tiny.EXPERT_FAMILIES["granitemoeshared"],
        lambda *at: Eagle3(
            *at,
            kind="qwen3",
            sizes={"num_hidden_layers": 2},
            norm_before_fc=True,
            norm_output=True,
            draft_vocab_size=VOCABULARY,
        ),
    ),
    "eagle3 usual layers": (DEEP, lambda *at: Eagle3(*at, (2, 3, 4), own={})),
    "eagle3 specforge": (tiny.QWEN3_5, lambda *at: Eagle3(*at, (1, 2, 1), own=FORGE)),
    "dflash": (tiny.QWEN3_5, lambda *at: DFlash(*at, (0, 1))),
    "dflash sliding": ({}, lambda *at: DFlash(*at, **SLIDING, final_logit_softcapping=2)),
    "dflash causal": (tiny.FAMILIES["gemma3"], lambda *at: DFlash(*at, is_causal=True)),
    "dspark": (tiny.EXPERT_FAMILIES["qwen3_moe"], DSpark),
    "dspark from masks": (
        {},
        lambda *at: DSpark(*at, sample_from_anchor=False, draft_vocab_size=VOCABULARY),
    ),
}


class Pair:
    """A target and its drafter."""

    def __init__(self, name, folder):
        torch.manual_seed(0)
        self.name, (sizes, make) = name, KINDS[name]
        self.target, self.folder = tiny.make_checkpoint(folder / "target", **sizes), folder / "own"
        self.reference = make(self.target, self.folder)

    def load(self, config=(), **options):
        own = {"method": "mtp"} if "mtp" in self.name else {"model": self.folder}
        own |= {"adaptive": False, "quantization": "none", "num_speculative_tokens": 3}
        return LLM(self.target, speculative_config=own | dict(config), **options)

    def check(self, drafts):
        assert drafts
        for (tokens, draft), rows in drafts.items():
            with torch.inference_mode():
                expected = self.reference.logits(list(tokens), draft.tokens)
            for (logits, listed), wanted in zip(rows, expected, strict=True):
                whole = np.full(VOCABULARY, np.nan)
                whole[self.reference.ids] = wanted
                assert tiny.distance(logits, whole[listed]) < 0.01, len(tokens)
            if "dspark" in self.name:
                assert draft.confidences == pytest.approx(self.reference.confidences, abs=0.01)
