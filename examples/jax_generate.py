"""A whole Qwen3-MoE, Mixtral or Granite model in JAX, with twinmoe's layers. Read it, and copy it.

    python examples/jax_generate.py ibm-granite/granite-3.1-1b-a400m-instruct \\
        "What is the capital of France?" --quantize int4 --group-size 32

`--mesh 4 2` spreads the experts over 4 devices, and their channels and the heads over 2. It needs
transformers, but only for the config and the tokenizer.
"""

# Parts of JAX have no annotations.
# mypy: allow-untyped-calls

import argparse
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import transformers

import twinmoe.jax as tm

Array = jax.Array
Weights = dict[str, Any]
Cache = tuple[Array, Array]  # keys and values, [layers, batch, heads, capacity, head size]
Start = Array | int | None  # how many tokens the cache holds; None for a prompt


class Config(NamedTuple):
    """What the forward pass needs beside arrays. It is hashable, so jit takes it as static."""

    layers: int
    key_heads: int
    head_size: int
    epsilon: float
    rope_theta: float
    window: int | None
    attention_scale: float
    embedding_scale: float
    residual_scale: float
    logit_divisor: float
    on_gpu: bool = False


def read_config(config: Any) -> Config:
    if config.model_type not in ("qwen3_moe", "mixtral", "granitemoe"):
        raise ValueError(f"model_type {config.model_type!r} is not one of this example's")
    if (rope := config.rope_parameters)["rope_type"] != "default":
        raise ValueError(f"rope_type {rope['rope_type']!r} is not this example's plain rotation")
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return Config(
        layers=config.num_hidden_layers,
        key_heads=config.num_key_value_heads,
        head_size=size,
        epsilon=config.rms_norm_eps,
        rope_theta=rope["rope_theta"],
        window=getattr(config, "sliding_window", None),
        attention_scale=getattr(config, "attention_multiplier", size**-0.5),
        embedding_scale=getattr(config, "embedding_multiplier", 1.0),
        residual_scale=getattr(config, "residual_multiplier", 1.0),
        logit_divisor=getattr(config, "logits_scaling", 1.0),
    )


def load(
    path: str, mesh: jax.sharding.Mesh | None = None, dtype: str = "bfloat16", **quantizing: Any
) -> tuple[Config, Weights]:
    """The layers' weights are stacked. A `mesh` has the Auto axes "ep" and "tp"."""
    stated = transformers.AutoConfig.from_pretrained(path)
    config = read_config(stated)

    def on(*spec: str | None) -> Any:
        return None if mesh is None else jax.NamedSharding(mesh, jax.P(*spec))

    def in_each(name: str) -> list[str]:
        return [f"model.layers.{index}.{name}" for index in range(config.layers)]

    def plain(name: str | list[str]) -> Array:
        return tm.load_tensor(path, name, on()).astype(dtype)

    layers: Weights = {
        "moe": tm.load_blocks(path, range(config.layers), on(None, "ep", "tp"), **quantizing),
        "attention_norm": plain(in_each("input_layernorm.weight")),
        "moe_norm": plain(in_each("post_attention_layernorm.weight")),
        "o": tm.load_weight(path, in_each("self_attn.o_proj"), on(None, None, "tp")),
    }
    for name in "qkv":
        layers[name] = tm.load_weight(path, in_each(f"self_attn.{name}_proj"), on(None, "tp"))
        if stated.model_type == "qwen3_moe" and name != "v":
            layers[f"{name}_norm"] = plain(in_each(f"self_attn.{name}_norm.weight"))
    embedding = plain("model.embed_tokens.weight")
    head = embedding if stated.tie_word_embeddings else plain("lm_head.weight")
    norm = plain("model.norm.weight")
    config = config._replace(on_gpu=all(device.platform == "gpu" for device in norm.devices()))
    return config, {"embedding": embedding, "layers": layers, "norm": norm, "head": head}


def normalize(config: Config, x: Array, weight: Array) -> Array:
    wide = x.astype(jnp.float32)
    wide *= jax.lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + config.epsilon)
    return weight * wide.astype(x.dtype)


def find_rotation(config: Config, length: int, start: Start) -> tuple[Array, Array]:
    """The cosines and sines of rotary embeddings, which all layers share."""
    half, positions = config.head_size // 2, jnp.arange(length) + (0 if start is None else start)
    angles = positions[:, None, None] * config.rope_theta ** (-jnp.arange(half) / half)
    return jnp.cos(angles), jnp.sin(angles)


def rotate(x: Array, cos: Array, sin: Array) -> Array:
    low, high = jnp.split(x, 2, -1)
    return jnp.concatenate([low * cos - high * sin, high * cos + low * sin], -1).astype(x.dtype)


def attend_to_cache(config: Config, q: Array, keys: Array, values: Array, start: Any) -> Array:
    """The heads that share a key head are the rows of one GEMM, which reads the cache once."""
    distance = start + jnp.arange(q.shape[1])[:, None] - jnp.arange(keys.shape[2])
    visible = (distance >= 0) & (distance < (config.window or keys.shape[2]))
    q = q.reshape(*q.shape[:2], config.key_heads, -1, config.head_size)
    scores = jnp.einsum("btkgd,bksd->bkgts", q, keys, preferred_element_type=jnp.float32)
    shares = jax.nn.softmax(jnp.where(visible, config.attention_scale * scores, -jnp.inf))
    return jnp.einsum("bkgts,bksd->btkgd", shares.astype(q.dtype), values)


def attend(
    config: Config, layer: Weights, x: Array, cache: Cache, index: Any, start: Any, rotation: Any
) -> tuple[Array, Cache]:
    rows = x.reshape(-1, x.shape[-1])
    q, k, v = (tm.linear(rows, layer[n]).reshape(*x.shape[:2], -1, config.head_size) for n in "qkv")
    if "q_norm" in layer:
        q, k = normalize(config, q, layer["q_norm"]), normalize(config, k, layer["k_norm"])
    q, k = rotate(q, *rotation), rotate(k, *rotation)
    held = 0 if start is None else start
    keys, values = (
        jax.lax.dynamic_update_slice(old, new.swapaxes(1, 2)[None], (index, 0, 0, held, 0))
        for old, new in zip(cache, (k, v), strict=True)
    )
    if start is None and config.on_gpu:  # a prompt sees only itself, and cuDNN stores no scores
        scale, window = config.attention_scale, (config.window - 1, 0) if config.window else None
        y = jax.nn.dot_product_attention(
            q, k, v, scale=scale, is_causal=True, local_window_size=window, implementation="cudnn"
        )
    else:
        y = attend_to_cache(config, q, keys[index], values[index], held)
    return tm.linear(y.reshape(len(rows), -1), layer["o"]).reshape(x.shape), (keys, values)


def mix_experts(layer: Weights, x: Array) -> Array:
    return tm.moe_block(x.reshape(-1, x.shape[-1]), layer["moe"]).reshape(x.shape)


def make_cache(config: Config, weights: Weights, batch: int, capacity: int) -> Cache:
    shape = config.layers, batch, config.key_heads, capacity, config.head_size
    return jnp.zeros(shape, weights["norm"].dtype), jnp.zeros(shape, weights["norm"].dtype)


@partial(jax.jit, static_argnums=0, donate_argnames="cache")
def forward(
    config: Config, weights: Weights, tokens: Array, cache: Cache, start: Start = None
) -> tuple[Array, Cache]:
    """The logits after the last of `tokens` [batch, length], which follow `start` in the cache."""

    # The cache is carried, and so updated in place. As an output of scan it would be copied.
    def run_layer(carry: tuple[Array, Cache], entry: tuple[Weights, Array]) -> tuple[Any, None]:
        (x, cache), (layer, index) = carry, entry
        normalized = normalize(config, x, layer["attention_norm"])
        y, cache = attend(config, layer, normalized, cache, index, start, rotation)
        x += config.residual_scale * y
        x += config.residual_scale * mix_experts(layer, normalize(config, x, layer["moe_norm"]))
        return (x, cache), None

    x = weights["embedding"][tokens] * config.embedding_scale
    rotation = find_rotation(config, tokens.shape[1], start)
    entries = weights["layers"], jnp.arange(config.layers)
    (x, cache), _ = jax.lax.scan(run_layer, (x, cache), entries)
    x = normalize(config, x[:, -1], weights["norm"])
    logits = jnp.einsum("bh,vh->bv", x, weights["head"], preferred_element_type=jnp.float32)
    return logits / config.logit_divisor, cache


def generate(config: Config, weights: Weights, prompt: list[int], limit: int) -> Iterator[int]:
    """Yields the likeliest token, `limit` times. It compiles twice: for the prompt, and for one."""
    cache = make_cache(config, weights, 1, len(prompt) + limit)
    logits, cache = forward(config, weights, jnp.array([prompt]), cache)
    for start in range(len(prompt), len(prompt) + limit):
        token = logits.argmax(-1, keepdims=True)
        logits, cache = forward(config, weights, token, cache, start)  # runs while the host yields
        yield token.item()


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Answers a question with a MoE model in JAX.")
    parser.add_argument("path", help="a checkpoint's folder, or its Hugging Face id")
    parser.add_argument("question")
    parser.add_argument("--quantize", help="a format, such as int4, for plain experts")
    parser.add_argument("--group-size", type=int)
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--mesh", type=int, nargs=2, metavar=("EP", "TP"))
    given = parser.parse_args(arguments)

    mesh = given.mesh and jax.make_mesh(given.mesh, ("ep", "tp"), (jax.sharding.AxisType.Auto,) * 2)
    config, weights = load(given.path, mesh, quantize=given.quantize, group_size=given.group_size)
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(given.path)
    chat = [{"role": "user", "content": given.question}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    answer = []
    for token in generate(config, weights, prompt, given.max_tokens):
        if token == tokenizer.eos_token_id:
            break
        answer.append(token)
    print(tokenizer.decode(answer))


if __name__ == "__main__":
    main()
