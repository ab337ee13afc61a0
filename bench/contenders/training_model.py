"""A decoder of Qwen3-30B's shape with generated int4 experts, on which LoRA is trained."""

import time
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

import twinmoe.torch as tm
from bench.contenders.training_torch import make_lora
from bench.contenders.twinmoe_torch import make_experts
from bench.serving.models import Config
from bench.suites.cases import Case, Settings

LOSS_TOKENS = 512  # whose logits exist at a time
TIMED_STEPS = 2


class Training(NamedTuple):
    tokens_per_second: float
    peak_bytes: int  # that torch allocated on the GPU
    losses: list[float]


def _draw(rows: int, columns: int, device: str) -> Tensor:
    return torch.empty(rows, columns, dtype=torch.bfloat16, device=device).normal_(0, columns**-0.5)


def _normalize(x: Tensor) -> Tensor:
    return functional.rms_norm(x, x.shape[-1:], eps=1e-6)


class _Layer(torch.nn.Module):
    def __init__(
        self, config: Config, case: Case, experts: tm.Experts[Tensor], device: str
    ) -> None:
        super().__init__()
        self.heads = [config["num_attention_heads"], *2 * [config["num_key_value_heads"]]]
        self.qkv = _draw(sum(self.heads) * config["head_dim"], case.hidden, device)
        self.output = _draw(case.hidden, self.heads[0] * config["head_dim"], device)
        router = tm.Router(weight=_draw(case.experts, case.hidden, device), top_k=case.top_k)
        own = tree_map_only(Tensor, Tensor.clone, experts)
        self.moe = tm.MoeBlock(tm.Block(router=router, experts=own))
        self.moe.set_lora(make_lora(case, device))

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        heads = functional.linear(_normalize(x), self.qkv).view(1, len(x), sum(self.heads), -1)
        q, k, v = torch.split(heads, self.heads, 2)
        q, k = (h * cos + h.roll(h.shape[3] // 2, 3) * sin for h in map(_normalize, (q, k)))
        q, k, v = (each.transpose(1, 2) for each in (q, k, v))
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + functional.linear(mixed.transpose(1, 2).reshape(len(x), -1), self.output)
        y: Tensor = self.moe(_normalize(x))
        return x + y


def train(config: Config, tokens: int, device: str) -> Training:
    """Eager steps of AdamW on one sequence, with every layer checkpointed.

    The adapters, on all three projections of every expert, and AdamW's moments are bfloat16.
    """
    sizes = "num_experts", "num_experts_per_tok", "hidden_size", "moe_intermediate_size"
    count, top_k, hidden, inner = (config[size] for size in sizes)
    case = Case(count, top_k, hidden, inner, "int4", 128)
    torch.manual_seed(0)
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    experts = make_experts(case, Settings(device=device))
    layers = [_Layer(config, case, experts, device) for _ in range(config["num_hidden_layers"])]
    del experts
    embedding, head = (_draw(config["vocab_size"], hidden, device) for _ in range(2))
    optimizer = torch.optim.AdamW([p for layer in layers for p in layer.parameters()], fused=True)

    text = torch.randint(len(head), (tokens + 1,), device=device)
    rates = 1e6 ** -(torch.arange(0, config["head_dim"], 2, device=device) / config["head_dim"])
    angles = torch.arange(tokens, device=device)[:, None, None] * rates
    cos, sin = angles.cos().bfloat16(), angles.sin().bfloat16()
    cos, sin = torch.cat([cos, cos], 2), torch.cat([-sin, sin], 2)

    def loss_of(x: Tensor, targets: Tensor) -> Tensor:
        logits = functional.linear(_normalize(x), head).float()
        return functional.cross_entropy(logits, targets, reduction="sum") / tokens

    def step() -> float:
        x = embedding[text[:-1]] * hidden**0.5
        for layer in layers:
            x = checkpoint(layer, x, cos, sin, use_reentrant=False)
        parts = zip(*(torch.split(rows, LOSS_TOKENS) for rows in (x, text[1:])), strict=True)
        loss: Any = sum(checkpoint(loss_of, *part, use_reentrant=False) for part in parts)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return float(loss.detach())

    losses, start = [step()], time.perf_counter()
    losses += [step() for _ in range(TIMED_STEPS)]
    rate = TIMED_STEPS * tokens / (time.perf_counter() - start)
    return Training(rate, torch.cuda.max_memory_allocated() if device == "cuda" else 0, losses)
