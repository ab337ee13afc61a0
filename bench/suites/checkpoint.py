"""A checkpoint of Qwen3-30B's shape with random int4 experts, written in about a second a GB."""

import json
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from bench.serving.models import MODELS, Config
from twinmoe._checkpoints.writing import write_shards

_SHARD_BYTES = 10**9
_GROUP_SIZE = 128
_DISTINCT = 3  # experts, of which the others are copies


def _list_tensors(config: Config) -> Iterator[tuple[str, NDArray[Any]]]:
    random, bfloat16 = np.random.default_rng(0), ml_dtypes.bfloat16
    hidden, width, head = (config[k] for k in ("hidden_size", "moe_intermediate_size", "head_dim"))

    def draw(rows: int, columns: int, scale: float) -> NDArray[Any]:
        """Of at most 1024 distinct rows, since drawing takes longer than writing."""
        distinct = random.standard_normal((min(rows, 1024), columns), np.float32) * scale
        return np.resize(distinct.astype(bfloat16), (rows, columns))

    @cache
    def plain(rows: int, columns: int) -> NDArray[Any]:
        return draw(rows, columns, columns**-0.5)

    @cache
    def quantized(rows: int, columns: int, _: object) -> dict[str, NDArray[Any]]:
        return {
            "weight_packed": random.integers(-(2**31), 2**31, (rows, columns // 8), np.int32),
            "weight_scale": draw(rows, columns // _GROUP_SIZE, 0.1 * columns**-0.5),
            "weight_shape": np.array([rows, columns]),
        }

    queries, keys = (head * config[f"num_{kind}_heads"] for kind in ("attention", "key_value"))
    attention = {"q": (queries, hidden), "k": (keys, hidden), "v": (keys, hidden)}
    projections = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
    norms = {"input_layernorm": hidden, "post_attention_layernorm": hidden}
    yield "model.embed_tokens.weight", draw(config["vocab_size"], hidden, 1)
    yield "lm_head.weight", plain(config["vocab_size"], hidden)
    yield "model.norm.weight", np.ones(hidden, bfloat16)
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        for name, size in (norms | {"self_attn.q_norm": head, "self_attn.k_norm": head}).items():
            yield f"{layer}.{name}.weight", np.ones(size, bfloat16)
        for name, shape in (attention | {"o": (hidden, queries)}).items():
            yield f"{layer}.self_attn.{name}_proj.weight", plain(*shape)
        yield f"{layer}.mlp.gate.weight", draw(config["num_experts"], hidden, hidden**-0.5)
        for expert in range(config["num_experts"]):
            for name, shape in projections.items():
                for kind, array in quantized(*shape, (name, expert % _DISTINCT)).items():
                    yield f"{layer}.mlp.experts.{expert}.{name}_proj.{kind}", array


def write_model(folder: Path, layers: int, **sizes: int) -> None:
    """The vocabulary shrinks with the depth, so that experts keep their share of the bytes."""
    config: Config = MODELS["qwen3-int4"] | {"dtype": "bfloat16"}
    vocabulary = config["vocab_size"] * layers // config["num_hidden_layers"] // 16 * 16
    config |= {"vocab_size": vocabulary} | sizes | {"num_hidden_layers": layers}
    write_shards(folder, _list_tensors(config), _SHARD_BYTES)
    (folder / "config.json").write_text(json.dumps(config))
