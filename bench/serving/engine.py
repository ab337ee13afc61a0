"""Starts one engine and times it. The environment must be set before this is imported."""

import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import vllm
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
from vllm.platforms import current_platform

from bench.serving.models import Config

_CONTEXT, _STEPS = 128, 16  # the tokens that a decoding request starts with, and adds
_REPLAYS = 20


def _fill(name: str, tensor: torch.Tensor, generator: torch.Generator) -> None:
    """Layers add little to a token's embedding, so each token keeps choosing experts of its own."""
    shift = 9 if "w2_" in name else 7  # an expert's weights are their codes over 2^shift
    if "global_scale" in name:
        tensor.fill_(2**shift)
    elif "scale" in name:
        by_dtype = {torch.uint8: 127 - shift, torch.float8_e4m3fn: 1}
        tensor.fill_(by_dtype.get(tensor.dtype, 2.0**-shift))
    elif not tensor.is_floating_point():
        # An int4 code of 0 stands for -8, whose bias would drive all tokens to the same experts.
        codes = tensor.view(torch.uint8)
        low, high = (torch.empty_like(codes).random_(1, 16, generator=generator) for _ in range(2))
        codes.copy_(low | high << 4)
    elif tensor.itemsize == 1:
        tensor.copy_(
            torch.empty_like(tensor, dtype=torch.bfloat16).normal_(0, 3, generator=generator)
        )
    elif tensor.ndim == 1 or "bias" in name:
        tensor.fill_("norm" in name)
    else:
        deviation = 30 if "embed" in name else tensor.shape[-1] ** -0.5
        tensor.normal_(0, deviation, generator=generator)


class _RandomLoader(DummyModelLoader):
    """vLLM's dummy weights leave integer codes unset, and give all layers the same router."""

    def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
        generator = torch.Generator(current_platform.device_type).manual_seed(0)
        for name, parameter in model.named_parameters():
            _fill(name, parameter.data, generator)


def _start(config: Config, backend: str, batches: list[int], prefill: int, extra: Config) -> Any:
    register_model_loader("random")(_RandomLoader)
    graphs = {"cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": batches}
    tokens = max(prefill, max(batches) * _CONTEXT)
    per_token = 4 * config["num_hidden_layers"] * config["num_key_value_heads"] * config["head_dim"]
    warm_ups = "enable_jit_warmup", "enable_cutedsl_warmup", "enable_flashinfer_autotune"
    options = {
        "load_format": "random",
        "dtype": "bfloat16",
        "skip_tokenizer_init": True,
        "enable_prefix_caching": False,
        "max_model_len": max(prefill, _CONTEXT) + _STEPS,
        "max_num_seqs": max(batches),
        "max_num_batched_tokens": tokens,
        "kv_cache_memory_bytes": 4 * tokens * per_token,
        "gpu_memory_utilization": 0.01,  # with the cache's size given, only a check of free memory
        "kernel_config": {"moe_backend": backend, **dict.fromkeys(warm_ups, False)},
    } | (
        {"compilation_config": {"mode": 0, **graphs}, "attention_backend": "TRITON_ATTN"}
        if current_platform.is_cuda()
        else {"enforce_eager": True}
    )
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        return vllm.LLM(folder, **options | extra)


def _generate(llm: Any, batch: int, context: int, steps: int) -> float:
    """In milliseconds."""
    vocabulary = llm.model_config.get_vocab_size()
    prompts = torch.randint(
        vocabulary, (batch, context), generator=torch.Generator().manual_seed(0)
    )
    requests = [{"prompt_token_ids": prompt} for prompt in prompts.tolist()]
    greedy = vllm.SamplingParams(temperature=0, max_tokens=steps, ignore_eos=True, detokenize=False)
    start = time.perf_counter()
    outputs = llm.generate(requests, greedy, use_tqdm=False)
    elapsed = time.perf_counter() - start
    if 2 * len({output.outputs[0].token_ids[-1] for output in outputs}) < batch:
        raise RuntimeError(
            "the requests came to the same tokens, so they would share their experts"
        )
    return 1e3 * elapsed


def _time_decode(llm: Any, batch: int) -> float:
    """The last step's graph, or without graphs the mean of whole steps."""
    replay = torch.cuda.CUDAGraph.replay
    with mock.patch.object(
        torch.cuda.CUDAGraph, "replay", autospec=True, side_effect=replay
    ) as spy:
        whole = _generate(llm, batch, _CONTEXT, _STEPS)
    if not spy.called:
        return (whole - _generate(llm, batch, _CONTEXT, 1)) / (_STEPS - 1)
    (graph,), times = spy.call_args.args, []
    for _ in range(5):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(_REPLAYS):
            graph.replay()
        torch.cuda.synchronize()
        times.append(1e3 * (time.perf_counter() - start) / _REPLAYS)
    return statistics.median(times)


def _name_kernels(model: torch.nn.Module) -> str:
    layer: Any = next(each for each in model.modules() if hasattr(each, "routed_experts"))
    kind = type(layer.routed_experts.quant_method.moe_kernel.fused_experts)
    return f"{kind.__module__.partition('.')[0]} {kind.__name__}"


def measure(
    config: Config, backend: str, batches: list[int], prefill: int, extra: Config
) -> Config:
    """`extra` holds more arguments for `vllm.LLM`."""
    start = time.perf_counter()
    llm = _start(config, backend, batches, prefill, extra)
    started = time.perf_counter() - start
    times = [_time_decode(llm, batch) for batch in batches]
    times.append(statistics.median([_generate(llm, 1, prefill, 1) for _ in range(6)][1:]))
    (kernels,) = llm.apply_model(_name_kernels)
    return {"kernels": kernels, "milliseconds": times, "start_seconds": started}
