"""Defines an EAGLE-3 drafter for PyTorch, in a form that learns from little data.

Its state is the target's hidden state, in the whitened space of the target's head, and then short
codes of the last two tokens. So it can start from two least-squares fits, and from heads that copy
what followed the same two tokens before.

It sees a token only through attention. So its other heads are fixed to see just their own position,
and are trained as one plain matrix.
"""

import math
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from forerun.checkpoints.shortlisted import SHORTLIST
from forerun.models.drafters.eagle3 import LAYERS_KEY
from forerun.training.corpus import Passages
from forerun.training.module import ROWS_AT_ONCE, TEMPERATURE, Tensor

HEAD_DIM, COPYING_HEADS, CODE = 128, 2, 48
# Only a head's first pairs of features turn much at this base, so the others can match codes.
ROPE_THETA, TURNING_PAIRS = 1e12, HEAD_DIM // 2 - CODE
MATCH_SCORE = 14  # of attention, where both tokens match
SELF_BIAS = 16  # With this in its queries and keys, a head sees only its own position.
EPSILON, RIDGE = 1e-6, 0.004
WHITENED_TOKENS, FITTED_TEXTS, RARE_CANDIDATES = 8192, 400, 256
BATCH_TEXTS = 4  # Only the first is unrolled, since later tokens matter less and cost as much.
MATRIX_RATE, VECTOR_RATE = 3e-4, 3e-3


def layers_of(count: int) -> tuple[int, ...]:
    """Returns the layers to read. The first one's input says which token it is, beyond doubt."""
    return 0, count // 2, count - 1


def state_width(hidden: int) -> int:
    return HEAD_DIM * max(2, math.ceil(hidden / HEAD_DIM))


def _normed(x: Tensor) -> Tensor:
    return functional.rms_norm(x, x.shape[-1:], eps=EPSILON)


def _fitted(inputs: Tensor, outputs: Tensor) -> Tensor:
    """Returns the matrix of a ridge regression."""
    ridge = RIDGE * len(inputs) * torch.eye(inputs.shape[1], device=inputs.device)
    return torch.linalg.solve(inputs.T @ inputs + ridge, inputs.T @ outputs).T


def _whitening(rows: Tensor, size: int) -> Tensor:
    """Returns the matrix that gives centred rows `size` uncorrelated features, or zeros."""
    variances, axes = torch.linalg.eigh(torch.cov(rows.T))
    scaled = (axes / (variances + 1e-4 * variances.mean()).sqrt())[:, -size:]
    return functional.pad(scaled, (0, size - scaled.shape[1]))


def _turned(x: Tensor, positions: Tensor) -> Tensor:
    """Applies RoPE, and returns [head, token, feature]."""
    pairs = torch.arange(HEAD_DIM // 2, device=x.device)
    angles = positions[:, None] * ROPE_THETA ** (-2 * pairs / HEAD_DIM)
    first, second = _by_head(x).chunk(2, -1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def _by_head(x: Tensor) -> Tensor:
    return x.unflatten(1, (-1, HEAD_DIM)).transpose(0, 1)


class Eagle3Drafter(nn.Module):  # type: ignore[misc]
    def __init__(
        self,
        tables: tuple[Tensor, Tensor],
        ranking: Tensor,
        shortlist: int,
        layers: tuple[int, ...],
        mlp_width: int | None,
        steps: int,
    ) -> None:
        """Takes the target's embedding and head, and a `ranking` of all ids by frequency."""
        super().__init__()
        (embedding, head), self.layers, self.steps = tables, layers, steps
        self.width = width = state_width(head.shape[1])
        self._predicted = width - 2 * CODE
        self._shortlist, usual = ranking[:shortlist], ranking[:WHITENED_TOKENS]
        places = torch.full((len(head),), len(self._shortlist))  # One row stands for all others.
        places[self._shortlist] = torch.arange(len(self._shortlist))
        mixing = nn.init.orthogonal_(torch.empty(head.shape[1], 2 * CODE))
        frozen = {
            "embedding": embedding,
            "head": head,
            "ranking": ranking,
            "places": places,
            "embedding_mean": embedding[usual].float().mean(0),
            "head_mean": head[usual].float().mean(0),
            "to_codes": _whitening(embedding[usual].float(), head.shape[1]) @ mixing,
            "to_predicted": _whitening(head[usual].float(), self._predicted),
        }
        for name, tensor in frozen.items():
            self.register_buffer(name, tensor, persistent=False)
        self.register_buffer("short_head", self._head_rows(self._shortlist), persistent=False)
        self.register_buffer("state_scales", torch.ones(len(layers), head.shape[1]))
        self.register_buffer("gain", torch.ones(()))

        inner, mlp_width = COPYING_HEADS * HEAD_DIM, mlp_width or width
        zeros = torch.zeros(len(self._shortlist) + 1, width)
        self.embedding_change = nn.Embedding.from_pretrained(zeros, freeze=False)
        self.fc = nn.Linear(self.state_scales.numel(), width, bias=False)
        # This is written as heads that see only their own token.
        self.direct = nn.Linear(2 * width, width)
        self.q, self.k, self.v = (nn.Linear(2 * width, inner, bias=False) for _ in "qkv")
        self.o = nn.Linear(inner, width, bias=False)
        self.gate, self.up = (nn.Linear(width, mlp_width, bias=False) for _ in range(2))
        self.down = nn.Linear(mlp_width, width, bias=False)
        self.norm_weight = nn.Parameter(torch.ones(width))

    def _head_rows(self, tokens: Tensor) -> Tensor:
        return (self.head[tokens].float() - self.head_mean) @ self.to_predicted

    def _codes(self, tokens: Tensor) -> Tensor:
        codes = (self.embedding[tokens].float() - self.embedding_mean) @ self.to_codes
        return _normed(codes.unflatten(1, (2, CODE)))

    def _embedded(self, tokens: Tensor) -> Tensor:
        known = _normed(torch.cat([self._head_rows(tokens), self._codes(tokens).flatten(1)], 1))
        return _normed(known + self.embedding_change(self.places[tokens]))

    def _text(self, passages: Passages, start: int) -> tuple[Tensor, Tensor, Tensor]:
        """Returns a text's tokens but the first, the layers' inputs before each, and the hidden
        states that gave those of the answer.
        """
        span, device = slice(start + 1, start + 1 + passages.remaining[start]), self.gain.device
        states = torch.from_numpy(passages.states[span]).to(device).float()
        states = states.unflatten(1, (len(self.layers) + 1, -1))
        hidden = states[:, -1]
        tokens = torch.from_numpy(passages.tokens[span]).to(device)
        return tokens, states[:, :-1], hidden[hidden.any(1)]

    def _first_state(self, states: Tensor) -> Tensor:
        return _normed(self.fc((_normed(states) * self.state_scales).flatten(1)))

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def start_from(self, passages: Passages) -> None:
        """Sets the weights that training begins with."""
        texts = [self._text(passages, at) for at in islice(passages.starts(), FITTED_TEXTS)]
        tokens = [
            torch.cat([ids.roll(back)[-len(hidden) :] for ids, _, hidden in texts])
            for back in range(3)
        ]
        states = _normed(torch.cat([states[-len(hidden) :] for _, states, hidden in texts]))
        unwhitening = torch.linalg.pinv(self.to_predicted).T
        predicted = torch.cat([hidden for _, _, hidden in texts]) @ unwhitening
        self.gain.copy_(predicted.square().mean().sqrt())
        self.state_scales.copy_((states.square().mean(0) + EPSILON).rsqrt())
        codes = (self._codes(each)[:, 0] for each in tokens[1:])
        wanted = torch.cat([predicted / self.gain, *codes], 1)
        self.fc.weight.copy_(_fitted((states * self.state_scales).flatten(1), wanted))
        first = self._first_state(states)
        inputs = torch.cat([self._embedded(tokens[0]), first, torch.ones_like(first[:, :1])], 1)
        direct = _fitted(inputs[:-1], wanted[1:] - first[:-1])
        self.direct.weight.copy_(direct[:, :-1])
        self.direct.bias.copy_(direct[:, -1])
        self._start_copying()

    def _start_copying(self) -> None:
        """Has the heads find the tokens that followed the last two, and raise their logits."""
        for each in (self.q, self.k, self.v, self.o, self.down):
            each.weight.zero_()
        values = nn.init.orthogonal_(torch.empty(self.v.out_features, self._predicted))
        self.v.weight[:, : self._predicted] = values
        self.o.weight[: self._predicted] = values.T / COPYING_HEADS
        match = torch.eye(CODE) * math.sqrt(MATCH_SCORE * math.sqrt(HEAD_DIM) / (2 * CODE))
        # These are the inputs at which the codes of a row's token and of the two before it begin.
        codes = self._predicted, self.width + self._predicted, 2 * self.width - CODE
        for index, row in enumerate(range(TURNING_PAIRS, self.q.out_features, HEAD_DIM // 2)):
            for matrix, column in ((self.q, codes[index % 2]), (self.k, codes[index % 2 + 1])):
                matrix.weight[row : row + CODE, column : column + CODE] = match

    def forward(self, tokens: Tensor, states: Tensor, rows: int, steps: int) -> Iterator[Tensor]:
        """Yields the state that each draft token comes from, for drafts after the last `rows`
        tokens. Each step has one row less, since the text ends.
        """
        positions = torch.arange(len(tokens), device=tokens.device)
        embedded, state = self._embedded(tokens), self._first_state(states)
        both = torch.cat([embedded, state], 1)
        keys, values = _turned(self.k(both), positions), _by_head(self.v(both))
        sees, both, state = positions <= positions[-rows:, None], both[-rows:], state[-rows:]
        for left in reversed(range(min(steps, rows))):
            queries = _turned(self.q(both), positions[-rows:])
            batched = queries[None], keys[None], values[None]
            mixed = functional.scaled_dot_product_attention(*batched, sees)
            x = state + self.direct(both) + self.o(mixed[0].transpose(0, 1).flatten(1))
            normed = _normed(x)
            x = x + self.down(functional.silu(self.gate(normed)) * self.up(normed))
            yield (out := _normed(x) * self.norm_weight)
            if left:
                state, rows = _normed(out[:-1]), rows - 1
                both = torch.cat([embedded[-rows:], state], 1)
                keys = torch.cat([keys, _turned(self.k(both), positions[-rows:])], 1)
                values = torch.cat([values, _by_head(self.v(both))], 1)
                sees = torch.cat([sees[:-1], torch.eye(rows, device=sees.device).bool()], 1)

    def rates(self) -> list[dict[str, Any]]:
        """Returns the optimizer's groups of parameters."""
        table = self.embedding_change.weight
        matrices = [each for each in self.parameters() if each.ndim > 1 and each is not table]
        vectors = [each for each in self.parameters() if each.ndim == 1]
        return [
            {"params": matrices, "lr": MATRIX_RATE, "weight_decay": 0},
            {"params": [table, *vectors], "lr": VECTOR_RATE, "weight_decay": 0},
        ]

    def num_batches(self, remaining: Any) -> float:
        return float(np.count_nonzero(remaining == 0) / BATCH_TEXTS)

    def batches(self, passages: Passages, generator: np.random.Generator) -> list[Any]:
        starts = generator.permutation(passages.starts())
        return np.array_split(starts, max(1, len(starts) // BATCH_TEXTS))

    def loss(self, passages: Passages, starts: Any, logit_scale: float) -> Tensor:
        """Returns the cross-entropy against the target's distributions, over the shortlist, the
        text's own tokens and a few others.
        """
        total, count = self.norm_weight.sum() * 0, 1
        for index, start in enumerate(starts):
            tokens, states, hidden = self._text(passages, start)
            if (rows := len(hidden) - 1) < 1:
                continue
            stride = max(1, min(len(self.ranking), 4 * WHITENED_TOKENS) // RARE_CANDIDATES)
            rare = self.ranking[start % stride :: stride][:RARE_CANDIDATES]
            others = torch.cat([tokens, rare]).unique()
            others = others[self.places[others] == len(self._shortlist)]
            theirs = self.head[torch.cat([self.ranking[: len(self._shortlist)], others])].float()
            wanted = (hidden[1:] * (logit_scale / TEMPERATURE) @ theirs.T).softmax(-1)
            head = torch.cat([self.short_head, self._head_rows(others)])
            steps = 1 if index else self.steps
            for step, out in enumerate(self(tokens[:-1], states[:-1], rows, steps)):
                logits = out[:, : self._predicted] * self._logit_gain(logit_scale) @ head.T
                total = total + functional.cross_entropy(logits, wanted[step:], reduction="sum")
            count += rows
        return total / count

    def _logit_gain(self, logit_scale: float) -> Tensor:
        return self.gain * logit_scale / TEMPERATURE

    def config(self, target: str, architecture: str) -> dict[str, Any]:
        """Returns a config in the layout of the `speculators` package."""
        (vocabulary, hidden), heads = self.head.shape, self.width // HEAD_DIM + COPYING_HEADS
        return {
            "architectures": ["Eagle3DraftModel"],
            "speculators_model_type": "eagle3",
            "speculators_config": {
                "algorithm": "eagle3",
                "default_proposal_method": "greedy",
                "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": self.steps}],
                "verifier": {"name_or_path": target, "architectures": [architecture]},
            },
            LAYERS_KEY: self.layers,
            "target_hidden_size": hidden,
            "draft_vocab_size": vocabulary,
            **dict.fromkeys(("fc_norm", "norm_before_residual", "norm_output"), True),
            "transformer_layer_config": {
                "model_type": "llama",
                "vocab_size": vocabulary,
                "hidden_size": self.width,
                "intermediate_size": self.up.out_features,
                "num_hidden_layers": 1,
                "num_attention_heads": heads,
                "num_key_value_heads": heads,
                "head_dim": HEAD_DIM,
                "attention_bias": True,
                "rms_norm_eps": EPSILON,
                "rope_theta": ROPE_THETA,
            },
            "dtype": "bfloat16",
        }

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def tensors(self, logit_scale: float) -> dict[str, Tensor]:
        pieces = torch.arange(len(self.head), device=self.gain.device).split(ROWS_AT_ONCE)
        gain, width, inner = self._logit_gain(logit_scale), self.width, self.q.out_features
        heads = (functional.pad(self._head_rows(ids) * gain, (0, 2 * CODE)) for ids in pieces)
        bias = SELF_BIAS * (torch.arange(width) % HEAD_DIM < TURNING_PAIRS)
        layer = {
            **{
                f"{n}.weight": torch.ones(width)
                for n in ("input_layernorm", "hidden_norm", "post_attention_layernorm")
            },
            "self_attn.q_proj.weight": functional.pad(self.q.weight, (0, 0, width, 0)),
            "self_attn.k_proj.weight": functional.pad(self.k.weight, (0, 0, width, 0)),
            "self_attn.v_proj.weight": torch.cat([self.direct.weight, self.v.weight]),
            "self_attn.o_proj.weight": torch.cat([torch.eye(width), self.o.weight.cpu()], 1),
            "self_attn.q_proj.bias": functional.pad(bias, (0, inner)),
            "self_attn.k_proj.bias": functional.pad(bias, (0, inner)),
            "self_attn.v_proj.bias": functional.pad(self.direct.bias, (0, inner)),
            "self_attn.o_proj.bias": torch.zeros(width),
            **{f"mlp.{n}_proj.weight": getattr(self, n).weight for n in ("gate", "up", "down")},
        }
        tensors = {
            "embed_tokens.weight": torch.cat([self._embedded(ids).bfloat16() for ids in pieces]),
            "lm_head.weight": torch.cat([rows.bfloat16() for rows in heads]),
            "fc.weight": self.fc.weight,
            "norm.weight": self.norm_weight,
            **{f"fc_norm.{index}.weight": each for index, each in enumerate(self.state_scales)},
            **{f"layers.0.{name}": each for name, each in layer.items()},
        }
        tensors = {name: each.cpu().bfloat16().contiguous() for name, each in tensors.items()}
        return tensors | {SHORTLIST: self.ranking[: 4 * WHITENED_TOKENS].cpu().clone()}
