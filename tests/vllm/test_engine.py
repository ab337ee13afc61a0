"""What an engine does to its layers besides running them.

Functions that start with `rank` and `world` run in the engine's process.
"""

from unittest import mock

import numpy as np
import pytest
import torch

from tests.support.harness import assert_same_bits
from tests.support.small_models import read_model, write_model
from tests.support.vllm_engines import answer, running


def _reloaded(rank, world, folder, prompts, options):
    """Starts from `first`, and loses its experts as in the deepest sleep."""
    first = options.pop("first")
    with running(world, first, **options) as engine:
        experts = engine.layers()[0].routed_experts

        def addresses():
            return [tensor.data_ptr() for tensor in experts.get_expert_weights()]

        before = addresses()
        for _ in range(2):
            for tensor in experts.get_expert_weights():
                tensor.data.view(torch.uint8).fill_(0xFF)
            engine.llm.collective_rpc("reload_weights", kwargs={"weights_path": str(folder)})
        assert addresses() == before, "captured graphs would read the old weights"
        return engine.answer(prompts)


@pytest.mark.parametrize(
    ("family", "format"),
    [
        ("qwen3_moe", "gptq-int4"),
        ("qwen3_moe", "ct-int4"),  # whose last tensor comes after vLLM has counted enough
        ("qwen3_moe", "ct-nvfp4"),
        ("deepseek_v3", "fp8-block"),
        ("gpt_oss", "mxfp4"),
    ],
)
def test_reloading_keeps_addresses(engine, generated, family, format):
    first, second = generated(family, format, seed=1), generated(family, format)
    assert second.ask(engine, _reloaded, first=first.folder).ops


def _filled_in_later(rank, world, folder, prompts, options):
    from safetensors.torch import load_file

    with running(world, folder, load_format="dummy", **options) as engine:
        weights = load_file(folder / "model.safetensors").items()
        engine.llm.collective_rpc("reload_weights", kwargs={"weights_iterator": weights})
        return engine.answer(prompts)


def test_a_trainer_can_send_the_first_weights(engine, generated):
    assert generated("qwen3_moe", "ct-nvfp4").ask(engine, _filled_in_later).ops == ["moe_block"]


def _slept(rank, world, folder, prompts, options):
    with running(world, folder, enable_sleep_mode=True, **options) as engine:
        engine.llm.sleep(1)
        engine.llm.wake_up()
        first = engine.answer(prompts)
        engine.llm.sleep(2)
        engine.llm.wake_up()
        engine.llm.collective_rpc("reload_weights")
        second = engine.answer(prompts)
        assert_same_bits(second.logits, first.logits)
        return second


@pytest.mark.parametrize("engine", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
def test_sleep_and_wake(engine, generated):
    """Needs the GPU to itself: vLLM asserts that the whole GPU's free memory grows."""
    assert generated("qwen3_moe", "ct-int4").ask(engine, _slept).ops


def _rebalanced(rank, world, folder, prompts, options):
    """vLLM's balancer needs GPUs. It moves rows of these tensors, and remaps the ids to match."""
    with running(world, folder, **options) as engine:
        (layer,) = engine.layers()
        assert layer.routed_experts.quant_method.supports_eplb
        for tensor in *layer.get_expert_weights(), layer.gate.weight:
            tensor.data.copy_(tensor.data[[2, 0, 3, 1]])
        return engine.answer(prompts)


@pytest.mark.parametrize("format", ["awq", "modelopt-nvfp4"])
def test_rebalancing_moves_all_of_an_expert(engine, generated, format):
    assert generated("qwen3_moe", format).ask(engine, _rebalanced).ops == ["moe_block"]


def _recording_routes(rank, world, folder, prompts, options):
    with running(world, folder, **options) as engine:
        recorded = []
        engine.layers()[0].router.set_capture_fn(recorded.append)
        got = engine.answer(prompts)
        assert recorded[0].shape == (prompts.size, 2)
        return got


def test_routing_goes_back_to_vllm_when_it_records_routes(engine, generated):
    assert generated("deepseek_v3", "fp8-block").ask(engine, _recording_routes).ops == ["moe"]


def _routers_for_gpus(rank, world, folder):
    """The CPU takes a router of its own, so this asks vLLM for those of a GPU."""
    from vllm.model_executor.layers.fused_moe.router import router_factory

    from twinmoe.vllm._routing import find_router

    bias = torch.zeros(8)
    grouped = {"use_grouped_topk": True, "num_expert_group": 2, "topk_group": 1}
    biased = {
        "scoring_func": "sigmoid",
        "e_score_correction_bias": bias,
        "routed_scaling_factor": 2.5,
    }
    names = "scoring", "num_groups", "group_scoring", "renormalize", "scaling_factor"
    with (
        running(world, folder) as engine,
        mock.patch.object(router_factory.current_platform, "is_cpu", return_value=False),
    ):
        for options, want in [
            ({"renormalize": False}, ("softmax", 1, "max", False, 1)),
            (biased, ("sigmoid", 1, "top2", True, 2.5)),
            (grouped, ("softmax", 2, "max", True, 1)),
            (grouped | biased, ("sigmoid", 2, "top2", True, 2.5)),
            (grouped | {"num_expert_group": 8}, None),
            (biased | {"scoring_func": "sqrtsoftplus"}, None),
            (biased | {"hash_indices_table": torch.zeros(64, 2)}, None),
            ({"custom_routing_function": print}, None),
        ]:
            theirs = router_factory.create_fused_moe_router(2, 8, **options)
            ours = find_router(engine.layers()[0].gate, theirs)
            assert (ours and tuple(getattr(ours, name) for name in names)) == want, options
            assert ours is None or ours.selection_bias is options.get("e_score_correction_bias")


def test_only_routing_that_twinmoe_knows_is_taken(engine, generated):
    engine(_routers_for_gpus, generated("deepseek_v3", "fp8-block").folder)


def _padded_batch(rank, world, folder):
    """vLLM captures a whole model in the context of an eager step, so only the size tells."""
    from vllm.forward_context import set_forward_context

    with running(world, folder) as engine, torch.inference_mode():
        (layer,) = engine.layers()
        layer.moe_config.max_capture_size = 4  # the CPU captures nothing
        x = torch.randn(4, 128, generator=torch.Generator().manual_seed(0)).to(layer.gate.weight)
        x[3] = torch.nan

        def run(is_padding):
            with set_forward_context(None, engine.worker.vllm_config, is_padding=is_padding):
                return layer._forward_impl(x, x, None)

        plain, padded = run(None), run(x[:, 0].isnan())
        torch.testing.assert_close(padded[:3], plain[:3])
        assert not padded[3].any(), "the padding reached an expert"
        # A mask of another length is not about these rows.
        torch.testing.assert_close(run(x.new_ones(8, dtype=torch.bool))[:3], plain[:3])


def test_the_padding_of_a_captured_batch_reaches_no_expert(engine, generated):
    engine(_padded_batch, generated("qwen3_moe", "ct-int4").folder)


def _through(rank, world, folder, prompts, options):
    """With one of vLLM's own dispatches that need no other rank, and DeepEP's wider rows."""
    from vllm.model_executor.layers.fused_moe import all2all_utils
    from vllm.model_executor.layers.fused_moe.prepare_finalize import batched

    from twinmoe.vllm import _kernels

    exchange = batched.BatchedPrepareAndFinalize(32, 4, 1, 0)
    empty = torch.empty

    def poisoned(*arguments, **keywords):
        tensor = empty(*arguments, **keywords)
        tensor.untyped_storage().fill_(0xFF)
        return tensor

    with (
        mock.patch.object(_kernels, "maybe_make_prepare_finalize", return_value=exchange),
        mock.patch.object(all2all_utils, "maybe_roundup_layer_hidden_size", return_value=256),
        mock.patch.object(torch, "empty", poisoned),
    ):
        # On a GPU, start-up runs the largest batch, which the exchange must hold.
        options |= {"enforce_eager": True, "max_num_batched_tokens": 32}
        return answer(rank, world, folder, prompts, options)


@pytest.mark.parametrize(
    ("family", "format"), [("mixtral", "ct-nvfp4"), ("mixtral", "ct-fp8-row"), ("gpt_oss", "mxfp4")]
)
def test_the_batched_format(engine, generated, family, format):
    assert generated(family, format).ask(engine, _through).ops == ["moe_batched_out"]


def _through_in_fp8(rank, world, *arguments):
    from vllm.model_executor.layers.fused_moe.config import FusedMoEParallelConfig

    with mock.patch.object(FusedMoEParallelConfig, "use_all2all_kernels", True):
        return _through(rank, world, *arguments)


def test_the_batched_format_in_fp8(engine, generated):
    model = generated("qwen3_moe", "fp8-block", hidden_size=256)
    (got,) = engine(_through_in_fp8, model.folder, model.prompts, {})
    model.check_fp8(got)
    assert got.ops == ["moe_batched_out"]


def _as_a_large_batch(rank, world, folder, prompts, options):
    """The prompts count as a large batch on Hopper."""
    from twinmoe.vllm import _kernels

    with (
        running(world, folder, **options) as engine,
        mock.patch.object(_kernels, "_is_hopper", return_value=True),
        mock.patch.object(_kernels, "_FEWEST_FP8_ROWS", 4),
    ):
        return engine.answer(prompts)


@pytest.mark.parametrize(
    ("family", "format"), [("qwen3_moe", "fp8-block"), ("mixtral", "ct-fp8-row")]
)
def test_large_batches_take_an_fp8_checkpoints_activations(engine, generated, family, format):
    """With one MoE layer, since FP8's error can change what a second one's router chooses."""
    model = generated(family, format, **({"num_hidden_layers": 1} if family == "mixtral" else {}))
    (got,) = engine(_as_a_large_batch, model.folder, model.prompts, {})
    model.check_fp8(got)


def test_large_batches_keep_16_bits_for_other_checkpoints(engine, generated):
    generated("qwen3_moe", "ct-int4").ask(engine, _as_a_large_batch)


def _invariant(rank, world, folder, prompts, options):
    from vllm import envs

    import twinmoe.torch as tm

    with (
        running(world, folder, **options) as engine,
        mock.patch.dict(vars(envs), VLLM_BATCH_INVARIANT=True),
        mock.patch.object(tm, "moe_block", wraps=tm.moe_block) as block,
        mock.patch.object(tm, "moe", wraps=tm.moe) as moe,
    ):
        got = engine.answer(prompts)
    calls = block.call_args_list + moe.call_args_list
    assert {call.kwargs["batch_invariant"] for call in calls} == {True}
    return got


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral"])
def test_batch_invariance_reaches_the_kernels(engine, generated, family):
    generated(family, "ct-nvfp4").ask(engine, _invariant)


@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiled(engine, generated, backend):
    compiled = {"enforce_eager": False, "compilation_config": {"mode": 2, "backend": backend}}
    assert generated("qwen3_moe", "ct-int4").ask(engine, **compiled).ops == ["moe_block"]


@pytest.mark.parametrize("engine", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
def test_compiled_and_captured_as_by_default(engine, generated):
    assert generated("deepseek_v3", "ct-int4").ask(engine, compilation_config={}).ops


def _takes_processed_weights(rank, world, folder):
    with running(world, folder) as engine:
        return engine.layers()[0].routed_experts.quant_method.supports_pre_processed_weights


def test_weights_in_the_layout_of_vllms_kernels_are_refused(engine, generated):
    """Its weight cache asks before it hands them over. They have the checkpoint's names."""
    assert engine(_takes_processed_weights, generated("qwen3_moe", "plain").folder) == [False]


def _memory_of_packing(rank, world, folder):
    """The most bytes that are held beyond the loaded weights, and the bytes of a layer."""
    activities = [torch.profiler.ProfilerActivity.CPU]
    with (
        torch.profiler.profile(activities=activities, profile_memory=True) as profile,
        running(world, folder, load_format="dummy", kv_cache_memory_bytes=1 << 19) as engine,
    ):
        weights = sum(tensor.nbytes for tensor in engine.model.parameters())
        layer = sum(tensor.nbytes for tensor in engine.layers()[0].get_expert_weights())
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    held = np.cumsum([event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())])
    return held.max() - weights, layer


@pytest.mark.parametrize("engine", ["cpu"], indirect=True)
def test_loading_takes_one_more_layer(engine, generated):
    ((extra, layer),) = engine(_memory_of_packing, generated("mixtral", "plain", 2048).folder)
    assert 0.9 * layer < extra < 1.05 * layer


@pytest.mark.parametrize("scale", [None, 0, 1e-23, np.inf])
def test_an_uncalibrated_expert_is_named(engine, generated, tmp_path, scale):
    model = generated("qwen3_moe", "ct-nvfp4")
    config, tensors = read_model(model.folder)
    name = "model.layers.1.mlp.experts.2.up_proj.weight_global_scale"
    del tensors[name]
    tensors |= {} if scale is None else {name: np.array([scale], np.float32)}
    with pytest.raises(AssertionError, match=r"layers.1.mlp.experts.w13_weight_global_scale is"):
        model._replace(folder=write_model(tmp_path, config, tensors)).ask(engine)


def _reloaded_without(rank, world, folder, endings):
    """Fresh memory holds ones here, as it might another layer's scales."""
    from safetensors.torch import load_file

    weights = load_file(folder / "model.safetensors")
    empty = torch.empty_strided
    for ending in endings:
        kept = [(name, weight) for name, weight in weights.items() if not name.endswith(ending)]
        with (
            running(world, folder) as engine,
            mock.patch.object(torch, "empty_strided", lambda **like: empty(**like).fill_(1)),
            pytest.raises(ValueError, match="weight_global_scale is missing"),
        ):
            engine.llm.collective_rpc("reload_weights", kwargs={"weights_iterator": kept})


def test_reloading_names_a_missing_global_scale(engine, generated):
    endings = "experts.2.up_proj.weight_global_scale", "down_proj.weight_global_scale"
    engine(_reloaded_without, generated("qwen3_moe", "ct-nvfp4").folder, endings)
