"""Options, routing and new weights for a whole model, as reinforcement learning needs them."""

import copy
from functools import partial

import numpy as np
import pytest
import torch

pytest.importorskip("transformers")

import twinmoe.torch as tm
from tests.support import oracle
from tests.support.every_model import model_class, round_projections, save_any_model
from tests.support.pretrained import load, modules_of
from tests.support.small_checkpoints import Checkpoint
from tests.support.small_models import TOKENS, logits, read_model, save_model, write_model
from twinmoe.torch._load import from_numpy
from twinmoe.torch._modules import Linear


@pytest.fixture
def model(tmp_path, device):
    folder = save_any_model(tmp_path / "model", "deepseek_v3", num_hidden_layers=3, n_group=2)
    round_projections(folder)
    return load(folder, device_map=device, batch_invariant=True).requires_grad_(False)


@pytest.mark.parametrize("model_type", ["deepseek_v3", "gpt_oss", "mixtral"])
def test_given_ids_are_weighted_by_the_routers_scores(tmp_path, device, model_type):
    checkpoint = Checkpoint(model_type, "plain" if model_type == "gpt_oss" else "ct-int4")
    block = tm.load_block(checkpoint.save(tmp_path), 1, device)
    x = torch.randn(9, 128, generator=torch.Generator().manual_seed(0)).half().to(device)
    own, router = tm.route(x, block.router), block.router
    torch.testing.assert_close(tm.route(x, router, ids=own[0].long()), own, rtol=0, atol=0)
    assert torch.equal(tm.moe_block(x, block, ids=own[0]), tm.moe_block(x, block))

    ids = (own[0] + 3) % 8
    given = ids.index_fill(0, ids.new_tensor([4]).long(), -1)
    ids[4] = own[0][4]
    scores = x.double() @ router.weight.double().T + (0 if router.bias is None else router.bias)
    scores = (scores.exp() if router.scoring == "softmax" else scores.sigmoid()).gather(
        1, ids.long()
    )
    weights = (router.scaling_factor * scores / scores.sum(1, True)).float()
    got = tm.route(x, router, ids=given)
    torch.testing.assert_close(got, (ids, weights), rtol=1e-3, atol=1e-6)
    routed = tm.Block(router=router, experts=block.experts)
    compiled = torch.compile(tm.MoeBlock(routed), backend="eager", fullgraph=True)
    assert torch.equal(compiled(x[None], ids=given[None])[0], tm.moe(x, block.experts, *got))
    assert tm.moe_block(x[:0], block, ids=ids[:0]).shape == (0, 128)
    with pytest.raises(ValueError, match=r"ids must have shape \[9, \d\], not \[8,"):
        tm.moe_block(x, block, ids=ids[1:])


def test_a_generation_is_replayed_in_one_pass(model):
    prompt = TOKENS.to(model.device)
    with tm.record_routing(model) as sampled:
        tokens = model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=3)
    assert (sampled.ids.shape, sampled.ids.dtype) == ((2, 10, 2, 2), torch.int32)
    with tm.record_routing(model) as own:
        want = model(tokens).logits
    assert torch.equal(own.ids[:, :8], sampled.ids[:, :8])
    with tm.replay_routing(model, own.ids.to("cpu", torch.uint8)):
        assert torch.equal(model(tokens).logits, want)

    for block in modules_of(model, tm.MoeBlock).values():
        block.block.router.weight.neg_()
    ids = torch.nn.functional.pad(sampled.ids, (0, 0, 0, 0, 0, 1), value=-1)  # the last is not fed
    with tm.replay_routing(model, ids), tm.record_routing(model) as replayed:
        got = model(tokens).logits
    with tm.record_routing(model) as fresh:
        assert not torch.equal(model(tokens).logits, got)
    assert torch.equal(replayed.ids[:, :-1], sampled.ids)
    assert torch.equal(replayed.ids[:, -1, 0], fresh.ids[:, -1, 0])
    assert not torch.equal(fresh.ids[:, :-1], sampled.ids)


def test_code_that_was_compiled_before_is_steered_too(model):
    block, x = model.model.layers[1].mlp, torch.ones(3, 128).to(model.device, torch.half)
    compiled = torch.compile(block, backend="eager")
    before = compiled(x)
    with tm.record_routing(block) as routing:
        compiled(x)
    with tm.replay_routing(block, (routing.ids + 1) % 4):
        assert torch.equal(compiled(x), block(x))
        assert not torch.equal(compiled(x), before)
        copied = copy.deepcopy(block)
    assert torch.equal(copied(x), before)
    tm.set_options(model, activations="fp8")
    assert torch.equal(compiled(x), block(x))
    assert not torch.equal(compiled(x), before)


def test_beams_cannot_be_recorded(model):
    generate = partial(model.generate, TOKENS.to(model.device), num_beams=2, max_new_tokens=1)
    assert generate().shape == (2, 9)
    with pytest.raises(ValueError, match="beam search reorders"), tm.record_routing(model):
        generate()


def test_what_cannot_be_recorded_or_replayed(model, tmp_path):
    ids, want = torch.zeros(2, 8, 2, 2, dtype=torch.int64), logits(model)
    for bad, error, message in (
        (ids[:, :, :1], ValueError, r"ids must have shape \[\.\.\., 2, 2\]"),
        (ids[:, 1:], ValueError, r"ids must have shape \[2, 8, 2\], as x has"),
        (ids + 4, ValueError, "below the 4 experts, but one is 4"),
        (ids.float(), TypeError, "ids must hold integers"),
        (ids.numpy(), TypeError, "ids must be"),
    ):
        with pytest.raises(error, match=message), tm.replay_routing(model, bad):
            logits(model)
    for steer in tm.record_routing, partial(tm.replay_routing, ids=ids):
        with pytest.raises(RuntimeError, match=r"layers\.1\.mlp did not run"), steer(model):
            pass
        with pytest.raises(RuntimeError, match="nested"), steer(model), steer(model):
            pass
    with pytest.raises(ValueError, match="one batch size"), tm.record_routing(model) as routing:
        [model(TOKENS[:size].to(model.device)) for size in (1, 2)]
    with pytest.raises(RuntimeError, match="known only once"):
        _ = routing.ids
    np.testing.assert_array_equal(logits(model), want)
    with pytest.raises(ValueError, match="routed by the model's own code"):
        tm.record_routing(load(save_any_model(tmp_path / "own", "dots1"))).__enter__()


@pytest.mark.parametrize("model_type", ["qwen3_moe", "dots1"])
def test_options_reach_every_packed_layer(tmp_path, model_type):
    round_projections(folder := save_any_model(tmp_path / "model", model_type))
    model = load(folder)
    plain = logits(model)
    tm.set_options(model, batch_invariant=True)
    tm.set_options(model, activations="fp8")
    assert all(each.batch_invariant for each in modules_of(model, Linear).values())
    assert 1e-3 < oracle.relative_error(logits(model), plain) < 0.5
    for bad in {"activations": "int8"}, {"batch_invariant": 1}, {"mode": "fused"}:
        with pytest.raises((TypeError, ValueError), match=next(iter(bad))):
            tm.set_options(model, **{"activations": None} | bad)
    assert not np.array_equal(logits(model), plain)
    tm.set_options(model, activations=None, dense_activations="fp8_token")
    assert 1e-3 < oracle.relative_error(logits(model), plain) < 0.5
    with pytest.raises(ValueError, match="none of the model's packed modules takes activations"):
        tm.set_options(model.model.layers[0].self_attn, activations="fp8")
    tm.set_options(model, dense_activations=None, batch_invariant=False)
    np.testing.assert_array_equal(logits(model), plain)
    with pytest.raises(ValueError, match="none of twinmoe's modules"):
        tm.set_options(model.model.norm, batch_invariant=True)


def save_trained(folder):
    """The same model with other weights. Gives them by the checkpoint's names."""
    config, tensors = read_model(folder)
    tensors = {n: np.flip(a, 0).copy() if a.ndim else a for n, a in tensors.items()}
    trained = write_model(folder.with_name("trained"), config, tensors)
    return trained, {name: from_numpy(array) for name, array in tensors.items()}


@pytest.mark.parametrize(
    "model_type",
    [
        *(
            "mixtral",
            "qwen2_moe",
            "deepseek_v4",
            "ernie4_5_moe",
            "minimax_m3_vl_text",
            "granitemoe",
        ),
        *("gpt_oss", "llama4_text", "nemotron_h", "gemma4_text", "phimoe"),
    ],
)
def test_an_update_gives_the_model_that_loading_would(tmp_path, device, model_type):
    folder = save_any_model(tmp_path / "model", model_type)
    trained, stored = save_trained(folder)
    options = {"quantize": "int4", "group_size": 32, "device_map": device}
    want = logits(tm.from_pretrained(trained, **options))
    plain = model_class(model_type).from_pretrained(trained)
    for weights in iter(plain.state_dict().items()), stored:
        model = tm.from_pretrained(folder, **options)
        addresses = [each.data_ptr() for each in (*model.parameters(), *model.buffers())]
        tm.update_weights(model, weights)
        np.testing.assert_array_equal(logits(model), want)
        assert addresses == [each.data_ptr() for each in (*model.parameters(), *model.buffers())]


def test_dense_layers_are_quantized_and_a_sender_may_reuse_its_buffer(tmp_path, device):
    folder = save_model(tmp_path / "model", "qwen2_moe")
    _, stored = save_trained(folder)
    round_projections(folder)
    model, bucket = load(folder, device_map=device), torch.empty(2**16, dtype=torch.bfloat16)
    tm.update_weights(
        model, ((n, bucket[: t.numel()].view_as(t).copy_(t)) for n, t in stored.items())
    )
    layer = model.model.layers[1]
    for name, got in (
        ("self_attn.q_proj", tm.dequantize(layer.self_attn.q_proj._tree())),
        ("mlp.shared_expert.up_proj", tm.dequantize(layer.mlp.block.shared)[1][0]),
        ("mlp.experts.2.gate_proj", tm.dequantize(layer.mlp.block.experts)[0][2]),
    ):
        want = tm.quantize_weight(stored[f"model.layers.1.{name}.weight"], "int4", 32)
        torch.testing.assert_close(got.cpu(), tm.dequantize(want), rtol=1e-3, atol=0)
    bias = layer.self_attn.q_proj(torch.zeros(128).to(device, torch.bfloat16))
    assert torch.equal(bias.cpu(), stored["model.layers.1.self_attn.q_proj.bias"])


def test_a_refused_update_changes_nothing(plain):
    _, stored = save_trained(plain)
    model, up = load(plain, "int8"), "model.layers.1.mlp.experts.3.up_proj.weight"
    want, pairs = logits(model), list(stored.items())
    for bad, message in (
        (
            {n: t for n, t in pairs if n != up},
            r"1\.mlp\.experts was not .* up of expert 3 is missing",
        ),
        (stored | {up: stored[up].T}, r"3\.up_proj\.weight must have shape \[64, 128\]"),
        (stored | {up: stored[up].to(torch.int8)}, "must have dtype"),
        (stored | {up: stored[up].float().numpy()}, r"up_proj\.weight must be"),
        (stored | {up.replace("3", "4"): stored[up]}, r"no place for .*experts\.4\.up_proj"),
        (stored | {up.replace("weight", "bias"): stored[up][:, 0]}, "no place for .*bias"),
        ([(up, stored[up])] * 2, "repeats weights"),
        (list(stored.values()), r"\(name, tensor\) pairs, not Tensor"),
        (None, "pairs, not NoneType"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            tm.update_weights(model, bad)
        np.testing.assert_array_equal(logits(model), want)
    shard = tm.MoeBlock(tm.load_block(plain, 1, shard=(1, 2)))
    with pytest.raises(ValueError, match="a shard of the experts, but has no group"):
        tm.update_weights(shard, {})
    tm.update_weights(twin := copy.deepcopy(model), {"model.norm.weight": torch.zeros(128)})
    assert not logits(twin).any()
