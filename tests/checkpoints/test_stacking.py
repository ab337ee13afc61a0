"""`load_blocks`, `load_tensor` and stacks of dense layers, in both frameworks."""

import gc
from functools import partial

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import twinmoe.jax
import twinmoe.torch
from tests.support.harness import assert_same_bits, only
from tests.support.mixed_checkpoints import three_formats
from tests.support.small_checkpoints import BF16, PREFIX, Checkpoint
from tests.support.small_dialects import Integers
from twinmoe._checkpoints import chunks
from twinmoe.jax import _load as jax_load

frameworks = only("torch", "jax")
DENSE = [f"{PREFIX}.experts.{expert}.up_proj" for expert in (2, 0)]


def two_layers(dialect="ct-nvfp4", other=None, model_type="qwen2_moe"):
    """Layers 1 and 3, the second with its experts in reverse."""
    checkpoint, second = (
        Checkpoint(model_type, d, count=4, hidden=64) for d in (dialect, other or dialect)
    )
    for name, array in second.tensors.items():
        if name.startswith(PREFIX):
            parts = name.replace(".1.", ".3.", 1).split(".")
            if parts[4] == "experts":
                parts[5] = str(3 - int(parts[5]))
            checkpoint.tensors[".".join(parts)] = array[::-1] if parts[4] == "gate" else array
    return checkpoint


@pytest.fixture(scope="module")
def checkpoint():
    checkpoint = two_layers()
    checkpoint.tensors["cube"] = np.arange(96, dtype=np.float32).reshape(4, 6, 4).astype(BF16)
    checkpoint.tensors["twin"] = -checkpoint.tensors["cube"]
    checkpoint.tensors["scalar"] = np.array(2.5, np.float32)
    checkpoint.tensors["wide"] = np.array([2**40])
    return checkpoint


@pytest.fixture(scope="module")
def folder(checkpoint, tmp_path_factory):
    return checkpoint.save(tmp_path_factory.mktemp("checkpoint"))


def on_mesh(*spec):
    return NamedSharding(Mesh(np.array(jax.devices("cpu"))[[[4, 1], [3, 2]]], ("a", "b")), P(*spec))


def assert_stack(stack, trees):
    assert {jax.tree.structure(tree) for tree in trees} == {jax.tree.structure(stack)}
    for array, *entries in zip(*map(jax.tree.leaves, (stack, *trees)), strict=True):
        assert_same_bits(np.asarray(array), np.stack(entries))


@frameworks
def test_all_layers_leave_out_multi_token_prediction(backend, tmp_path):
    checkpoint, load = two_layers(), partial(backend.load_blocks, device=backend.device)
    checkpoint.config["num_hidden_layers"] = 3
    folder = checkpoint.save(tmp_path)
    assert_stack(load(folder), [backend.load_block(folder, 1, backend.device)])
    assert len(load(folder, [1, 3]).router.weight) == 2
    checkpoint.config["num_hidden_layers"] = 1
    with pytest.raises(ValueError, match="num_hidden_layers is 1, but the first MoE layer is 1"):
        load(checkpoint.save(tmp_path))


@frameworks
@pytest.mark.parametrize(
    ("layers", "options"), [(None, {}), ([3, 1, 3], {"shard": (1, 2), "tensor_shard": (1, 2)})]
)
def test_a_stack_holds_each_layer(backend, folder, monkeypatch, layers, options):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 1)
    stack = backend.load_blocks(folder, layers, backend.device, **options)
    each = [backend.load_block(folder, n, backend.device, **options) for n in layers or (1, 3)]
    assert_stack(stack, each)


def test_a_stack_is_quantized_onto_a_mesh(tmp_path):
    folder, options = two_layers("plain", model_type="mixtral").save(tmp_path), {"quantize": "fp8"}
    stack = twinmoe.jax.load_blocks(folder, device=on_mesh(None, "b"), **options)
    assert_stack(stack, [twinmoe.jax.load_block(folder, n, **options) for n in (1, 3)])
    assert {array.sharding for array in jax.tree.leaves(stack.experts)} == {on_mesh(None, "b")}


def test_jax_holds_only_the_stack_and_a_chunk(folder, monkeypatch):
    write, held = jax_load.Target.write, []

    def count_bytes():
        return sum(array.nbytes for array in jax.live_arrays("cpu"))

    def writing(target, wholes, parts, start):
        addresses = [array.unsafe_buffer_pointer() for array in wholes]
        held.append(count_bytes())
        wholes = write(target, wholes, parts, start)
        assert [array.unsafe_buffer_pointer() for array in wholes] == addresses
        return wholes

    monkeypatch.setattr(chunks, "CHUNK_BYTES", 1)
    monkeypatch.setattr(jax_load.Target, "write", writing)
    gc.collect()
    before, stack = count_bytes(), twinmoe.jax.load_blocks(folder, device="cpu")
    shared_expert = (
        sum(array.nbytes for array in jax.tree.leaves(stack.shared)) // 2
    )  # the largest chunk
    assert (
        max(held) - before
        < sum(array.nbytes for array in jax.tree.leaves(stack)) + 1.5 * shared_expert
    )


@frameworks
def test_what_cannot_be_stacked_is_named(backend, folder, tmp_path):
    load = partial(backend.load_blocks, device=backend.device)
    unlike = two_layers(Integers(scale_dtype=BF16), Integers(scale_dtype=np.float16))
    for path, layers, message in (
        (folder, [], "layers must not be empty"),
        (folder, [1, 0], "layer 0 is dense"),
        (folder, 1, "layers must be a list of integers or None, not int"),
        (folder, [1.0], "each of layers must be an integer"),
        (unlike.save(tmp_path / "a"), None, r"layer 3 cannot be stacked on layer 1: experts\.down"),
        (three_formats().save(tmp_path / "b"), None, r"experts\.1\.gate_proj.* another format"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            load(path, layers)


@frameworks
def test_tensors_load_by_name(backend, checkpoint, folder):
    def load(name):
        return backend.load_tensor(folder, name, backend.device)

    tensors = checkpoint.tensors
    for name in "cube", "scalar", f"{PREFIX}.gate.weight":
        assert_same_bits(load(name), tensors[name])
    assert_same_bits(load(["twin", "cube"]), np.stack([tensors["twin"], tensors["cube"]]))
    assert_same_bits(load([f"{name}.weight" for name in DENSE]), checkpoint.experts[1][[2, 0]])
    for name, message in (
        ("other", "tensor other is missing"),
        (["cube", "scalar"], r"scalar cannot be stacked on .*cube: shape is \(\)"),
        ([], "name must not be an empty list"),
        (3, "name must be of type str"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            load(name)


def test_fp8_codes_are_not_taken_for_weights(tmp_path):
    checkpoint = Checkpoint("mixtral", "fp8", count=4)
    weight = twinmoe.torch.load_tensor(checkpoint.save(tmp_path), f"{DENSE[0]}.weight", "cpu")
    assert_same_bits(weight.numpy(), checkpoint.experts[1][2])


@frameworks
def test_dense_layers_stack(backend, folder):
    stack, *each = (backend.load_weight(folder, n, backend.device) for n in (DENSE, *DENSE))
    assert_stack(stack, each)


@pytest.mark.parametrize("spec", [(), ("a", "b"), (None, ("b", "a")), (None, "a", "b")], ids=str)
def test_tensors_load_onto_a_sharding(checkpoint, folder, spec):
    tensors, sharding = checkpoint.tensors, on_mesh(*spec)
    for name, want in (
        (["twin", "cube"], np.stack([tensors["twin"], tensors["cube"]])),
        ([f"{name}.weight" for name in DENSE], checkpoint.experts[1][[2, 0]]),
    ):
        array = twinmoe.jax.load_tensor(folder, name, sharding)
        assert array.sharding == sharding
        for part in array.addressable_shards:
            assert_same_bits(np.asarray(part.data), want[part.index])


def test_what_jax_cannot_hold_is_named(folder):
    with pytest.raises(ValueError, match=r"cuts \[1, 4\] ways, but .*cube has shape \[4, 6, 4\]"):
        twinmoe.jax.load_tensor(folder, "cube", on_mesh(None, ("a", "b")))
    with pytest.raises(TypeError, match="wide is int64, which JAX would narrow"):
        twinmoe.jax.load_tensor(folder, "wide")
    with pytest.raises(ValueError, match="may shard only axis 1, the experts, and axis 2"):
        twinmoe.jax.load_blocks(folder, None, on_mesh("a"))
