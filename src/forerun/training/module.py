"""Defines an LSTM speculator for PyTorch, in a form that learns from little data.

Its embedding and head are the target's own, frozen, times a learned matrix. So what it learns about
one token carries over to similar ones, seen or not. Only the shortlist's tokens get a learned
correction of their own. `tensors` multiplies all of that out, into Snowflake's layout.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from forerun.checkpoints.shortlisted import SHORTLIST
from forerun.models.speculator import EPSILON, GATES, STACKED_ARCHITECTURES, embedding_weight
from forerun.training.corpus import Passages

Tensor = Any
ROWS_AT_ONCE = 4096
# Adam moves every parameter at one pace. These speed up two that have far to go.
EMBEDDING_PACE, OUTPUT_GAIN = 4, 4
RUN_TOKENS, BATCH_RUNS = 8, 64  # Neighbouring positions share their targets' distributions.
LEARNING_RATE, WEIGHT_DECAY = 2e-3, 0.1
TEMPERATURE = 0.6  # Soft targets teach more than tokens do; sharpened, they still favour the top.


def _normalized(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + EPSILON)


class Norm(nn.Module):  # type: ignore[misc]
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))

    def forward(self, x: Tensor) -> Tensor:
        return self.weight * _normalized(x) + self.bias


class LstmSpeculator(nn.Module):  # type: ignore[misc]
    def __init__(
        self, embedding: Tensor, head: Tensor, shortlist: Tensor, width: int, steps: int
    ) -> None:
        """Takes the target's `embedding` and `head`, [vocabulary, hidden size], and the sorted ids
        of the `shortlist`.
        """
        super().__init__()
        self.steps, self.width = steps, width
        (vocabulary, hidden), count = head.shape, len(shortlist)
        places = torch.full((vocabulary,), count)  # One further row stands for all other tokens.
        places[shortlist] = torch.arange(count)
        self._head = head  # Of all its rows, only the shortlist's need to be on the device.
        short_head = head[shortlist].float()
        frozen = {
            "shortlist": shortlist,
            "places": places,
            "embedding": embedding,
            "embedding_mean": embedding[shortlist].float().mean(0),
            "short_head": short_head,
            "head_mean": short_head.mean(0),  # It moves all logits alike, and would swamp the rest.
        }
        for name, tensor in frozen.items():
            self.register_buffer(name, tensor, persistent=False)
        self._head_gain = 1 / (float((short_head - self.head_mean).std()) * math.sqrt(hidden))

        self.from_embedding = nn.Linear(hidden, width, bias=False)
        zeros = torch.zeros(count + 1, width)
        self.embedding_change = nn.Embedding(count + 1, width, _weight=zeros)
        self.projections = nn.ModuleList(
            nn.Linear(inputs, len(GATES) * width, bias=False) for inputs in (hidden, width)
        )
        self.cell_ln, self.state_ln = Norm(width), Norm(width)
        self.to_head = nn.Linear(width, hidden, bias=False)
        self.head_change = nn.Parameter(torch.zeros(count, hidden))

    def _embedded(self, tokens: Tensor) -> Tensor:
        known = _normalized(self.embedding[tokens].float() - self.embedding_mean)
        change = self.embedding_change(self.places[tokens])
        return self.from_embedding(known) + EMBEDDING_PACE * change

    def forward(self, hidden: Tensor, tokens: list[Tensor]) -> Iterator[Tensor]:
        """Yields each step's logits over the shortlist. A later step may have fewer rows."""
        state, cell = _normalized(hidden) * math.sqrt(0.5), None
        head = (self.short_head - self.head_mean) * self._head_gain + self.head_change
        for step, newest in enumerate(tokens):
            projected = self.projections[min(step, 1)](state[: len(newest)]).chunk(len(GATES), -1)
            embedded = self._embedded(newest)
            sums = {gate: part + embedded for gate, part in zip(GATES, projected, strict=True)}
            added = sums["input"].sigmoid() * functional.gelu(self.cell_ln(sums["cell"]))
            cell = added if cell is None else added + sums["forget"].sigmoid() * cell[: len(newest)]
            state = sums["output"].sigmoid() * functional.gelu(self.state_ln(cell))
            yield OUTPUT_GAIN * self.to_head(state) @ head.T

    def rates(self) -> list[dict[str, Any]]:
        """Returns the optimizer's groups of parameters."""
        matrices = [each for each in self.parameters() if each.ndim > 1]
        vectors = [each for each in self.parameters() if each.ndim == 1]
        return [
            {"params": matrices, "lr": LEARNING_RATE, "weight_decay": WEIGHT_DECAY},
            {"params": vectors, "lr": LEARNING_RATE, "weight_decay": 0},
        ]

    def num_batches(self, remaining: Any) -> float:
        return len(remaining) / RUN_TOKENS / BATCH_RUNS

    def batches(self, passages: Passages, generator: np.random.Generator) -> list[Any]:
        """Returns each batch, as the positions at which its runs start."""
        first = generator.integers(min(RUN_TOKENS, len(passages.tokens)))
        starts = generator.permutation(np.arange(first, len(passages.tokens), RUN_TOKENS))
        return np.array_split(starts, max(1, len(starts) // BATCH_RUNS))

    def loss(self, passages: Passages, starts: Any, logit_scale: float) -> Tensor:
        """Returns a batch's cross-entropy against the target's distributions.

        Head i at position p gets token p + i, and is taught the distribution of the one after.
        """
        places = starts[:, None] + np.arange(RUN_TOKENS + self.steps)
        index = np.minimum(places, len(passages.tokens) - 1)
        device = self.short_head.device
        tokens, remaining, states = (torch.from_numpy(each[index]).to(device) for each in passages)
        states = states.float()
        targets = (states[:, 1:] * (logit_scale / TEMPERATURE) @ self.short_head.T).softmax(-1)
        # Later heads matter less, and cost as much: each gets half the rows of the one before.
        counts = [max(1, len(starts) >> step) for step in range(self.steps)]
        inputs = [tokens[:count, step : step + RUN_TOKENS] for step, count in enumerate(counts)]
        total = 0
        for step, logits in enumerate(self(states[:, :RUN_TOKENS], inputs)):
            wanted = targets[: len(logits), step : step + RUN_TOKENS]
            losses = -(functional.log_softmax(logits, -1) * wanted).sum(-1)
            total = total + (losses * (remaining[: len(logits), :RUN_TOKENS] > step)).sum()
        return total / (RUN_TOKENS * sum(counts))

    def config(self) -> dict[str, Any]:
        vocabulary, hidden = self._head.shape
        return {
            "architectures": [STACKED_ARCHITECTURES[0]],
            "model_type": "mlp_speculator",
            "method": "sum_lstm",
            "vocab_size": vocabulary,
            "input_hidden_dim": hidden,
            **dict.fromkeys(("emb_dim", "proj_dim", "inner_dim"), str(self.width)),
            "n_predict": self.steps,
            "n_candidates": self.steps,
            "top_k_tokens_per_head": [1] * self.steps,
            **dict.fromkeys(("tie_weights", "tie_lstm_embs", "scale_input"), True),
            "torch_dtype": "bfloat16",
        }

    def tensors(self) -> dict[str, Tensor]:
        embeddings, heads, weight = [], [], embedding_weight(self.steps, self.width)
        with torch.no_grad():
            changes = functional.pad(self.head_change, (0, 0, 0, 1))
            for tokens in torch.arange(len(self._head)).split(ROWS_AT_ONCE):
                rows = self._head[tokens].to(changes) - self.head_mean
                tokens = tokens.to(changes.device)
                rows = rows * self._head_gain + changes[self.places[tokens]]
                heads.append((OUTPUT_GAIN * rows @ self.to_head.weight).bfloat16().cpu())
                embeddings.append((self._embedded(tokens) / weight).bfloat16().cpu())
        tensors = {"forget_emb.0.weight": torch.cat(embeddings), "head.0.weight": torch.cat(heads)}
        for step, projection in enumerate(self.projections):
            parts = zip(GATES, projection.weight.chunk(len(GATES)), strict=True)
            tensors |= {f"{gate}_proj.{step}.weight": part for gate, part in parts}
        for norm in ("cell_ln", "state_ln"):
            tensors |= {f"{norm}.0.{n}": each for n, each in getattr(self, norm).named_parameters()}
        tensors = {
            name: each.detach().cpu().bfloat16().contiguous() for name, each in tensors.items()
        }
        return tensors | {SHORTLIST: self.shortlist.cpu()}
