"""Models of NNX modules pass through Orbax, also onto another mesh."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

pytest.importorskip("flax")
pytest.importorskip("orbax.checkpoint")

import orbax.checkpoint as ocp
from flax import nnx

import twinmoe.jax as tm
from tests.support.jax_cases import assert_same, default_device, make_tokens  # noqa: F401
from tests.support.jax_meshes import AUTO, EXPLICIT
from tests.support.mixed_checkpoints import three_formats
from tests.support.small_checkpoints import BF16, PREFIX, Checkpoint
from tests.support.small_dialects import Integers
from twinmoe.jax.nnx import Linear, MoeBlock, describe_state, export_state, import_state

DENSE = f"{PREFIX}.experts.0.up_proj"


class Model(nnx.Module):
    def __init__(self, folder, mesh=None, experts=(), dense=(), stacked=False):
        def on(*spec):
            return mesh and NamedSharding(mesh, P(*[None] * stacked, *spec))

        load, layer = (tm.load_blocks, [1, 1]) if stacked else (tm.load_block, 1)
        self.layers = nnx.List([MoeBlock(load(folder, layer, on(*experts)))])
        self.head = Linear(tm.load_weight(folder, [DENSE] * 2 if stacked else DENSE, on(*dense)))
        self.scale = nnx.Param(jax.device_put(np.arange(4, dtype=np.float32), on()))


def blank(model):
    return jax.tree.map(lambda a: jax.device_put(np.zeros(a.shape, a.dtype), a.sharding), model)


def abstract(model):
    return jax.tree.map(
        lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=a.sharding), model
    )


def carry_over(source, model, path):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, export_state(source))
        checkpointer.wait_until_finished()
        import_state(model, checkpointer.restore(path, describe_state(model)))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    checkpoint = Checkpoint("qwen2_moe", "ct-int4-order", count=4)
    return checkpoint.save(tmp_path_factory.mktemp("checkpoint"))


def test_the_entries_are_those_of_state_dict(folder):
    model = Model(folder)
    state = export_state(model)
    for prefix, module in ("layers.0.", model.layers[0]), ("head.", model.head):
        own = {n.removeprefix(prefix): a for n, a in state.items() if n.startswith(prefix)}
        want = module.state_dict()
        assert own.keys() - want.keys() <= {"experts.identity"}
        assert_same(*({n: each[n] for n in want if n != "description"} for each in (own, want)))
        twin = blank(module)
        twin.load_state_dict(own)
        assert_same(twin, module)


@pytest.mark.parametrize(
    ("stacked", "experts", "dense", "make"),
    [(False, [("ep", "dp")], [], blank), (True, ["ep", "dp"], ["dp"], abstract)],
    ids=["experts", "stack-with-channels"],
)
def test_restores_onto_another_mesh(tmp_path, stacked, experts, dense, make):
    folder = Checkpoint("mixtral", count=4, hidden=64).save(tmp_path / "checkpoint")
    devices, axes = np.array(jax.devices("cpu")), ("ep", "dp")
    meshes = Mesh(devices[[[0, 1]]], axes), Mesh(devices[[[3, 2], [1, 0]]], axes, (EXPLICIT,) * 2)
    source, want = (Model(folder, mesh, experts, dense, stacked) for mesh in meshes)
    model = make(want)
    carry_over(source, model, tmp_path / "saved")
    assert_same(model, want)
    assert jax.tree.leaves(abstract(model)) == jax.tree.leaves(abstract(want))


def cut_in(folder, count, kinds, side=0, stacked=False):
    devices = np.reshape(jax.devices("cpu")[: 2 * count], (2, count))
    dense = [None] * side + ["tp"]
    return Model(folder, Mesh(devices, ("ep", "tp"), kinds), ["ep", "tp"], dense, stacked)


@pytest.mark.parametrize(
    ("dialect", "intermediate", "side"),
    [
        ("gptq", 256, 1),  # whose groups are cut
        ("ct-nvfp4", 64, 0),
        ("ct-int8-channel", 192, 1),
        ("ct-fp8-block", 192, 0),
        ("plain", 64, 1),
    ],
)
def test_a_state_is_the_same_however_the_weights_are_cut(tmp_path, dialect, intermediate, side):
    options = {"count": 4, "intermediate": intermediate, "biased": True, "quantize_shared": True}
    folder = Checkpoint("qwen2_moe", dialect, **options).save(tmp_path)
    want, model = export_state(Model(folder)), cut_in(folder, 4, (EXPLICIT, AUTO), side)
    assert_same(export_state(model), want)
    import_state(filled := blank(model), want)
    assert_same(filled, model)


@pytest.mark.parametrize("dialect", ["ct-int4", "ct-mxfp4", "ct-int8-channel", "plain"])
def test_so_is_that_of_shards_with_idle_channels(tmp_path, dialect):
    folder = Checkpoint("mixtral", dialect, count=4, intermediate=96).save(tmp_path)
    mesh = Mesh(np.array(jax.devices("cpu")[:8]), ("tp",), (EXPLICIT,))
    model = MoeBlock(tm.load_block(folder, 1, NamedSharding(mesh, P(None, "tp"))))
    want = export_state(MoeBlock(tm.load_block(folder, 1)))
    assert_same(export_state(model), want)
    import_state(filled := blank(model), want)
    assert_same(filled, model)


@pytest.mark.parametrize("dialect", ["gptq", "ct-int4-order"])
def test_restores_onto_another_number_of_tensor_shards(tmp_path, dialect):
    checkpoint = Checkpoint("mixtral", dialect, count=4, intermediate=128)
    folder = checkpoint.save(tmp_path / "checkpoint")
    source = cut_in(folder, 2, (AUTO, AUTO), stacked=True)
    want = cut_in(folder, 4, (EXPLICIT, EXPLICIT), stacked=True)
    carry_over(source, model := abstract(want), tmp_path / "saved")
    assert_same(model, want)
    assert jax.tree.leaves(abstract(model)) == jax.tree.leaves(abstract(want))
    codes = export_state(want)["layers.0.experts.down.codes"]
    assert codes.addressable_shards[0].data.size * 8 == codes.size


def test_a_cut_state_lacks_the_act_order_of_down(tmp_path):
    folder = Checkpoint("mixtral", "ct-int4-order", count=4, intermediate=128).save(tmp_path)
    with pytest.raises(ValueError, match=r"state lacks layers\.0\.experts\.down\.order"):
        import_state(Model(folder), export_state(cut_in(folder, 2, (AUTO, AUTO))))


def test_input_scales_and_mixed_formats_return(tmp_path):
    calibrated = Checkpoint("mixtral", "ct-nvfp4", hidden=64).save(tmp_path / "nvfp4")
    mixed = three_formats(model_type="mixtral", hidden=64).save(tmp_path / "mixed")
    source = nnx.List([MoeBlock(tm.load_block(each, 1)) for each in (calibrated, mixed)])
    assert source[0].block.experts._input_scales is not None
    assert type(source[1].block.experts).__name__ == "MixedExperts"
    model = blank(source)
    carry_over(source, model, tmp_path / "saved")
    assert_same(model, source)


def test_a_traced_model_is_filled(folder, tmp_path):
    def build():
        return nnx.List([Model(folder), nnx.Rngs(3)])

    model = nnx.eval_shape(build)
    carry_over(source := build(), model, tmp_path / "saved")
    assert_same(model[0], source[0])
    assert model[1]() == source[1]()


def test_a_traced_model_takes_the_devices_of_set_mesh(folder):
    mesh = Mesh(np.reshape(jax.devices("cpu")[:2], (1, 2)), ("dp", "ep"), (EXPLICIT,) * 2)
    source = Linear(tm.load_weight(folder, DENSE, NamedSharding(mesh, P("ep"))))
    model, state = nnx.eval_shape(lambda: Linear(source.weight)), export_state(source)
    with pytest.raises(ValueError, match=r"abstract mesh .* within jax\.set_mesh"):
        import_state(model, state)
    with jax.set_mesh(mesh):
        import_state(model, state)
    assert_same(model, source)
    for got, want in zip(*map(jax.tree.leaves, (model, source)), strict=True):
        assert got.sharding.is_equivalent_to(want.sharding, got.ndim)


def test_a_loaded_state_stays_its_owners(folder):
    def align(array):
        """JAX on the CPU shares the memory of such an array."""
        room = np.empty(array.nbytes + 64, np.uint8)
        aligned = room[-room.ctypes.data % 64 :][: array.nbytes].view(array.dtype)
        aligned[:] = np.ravel(array)
        return aligned.reshape(array.shape)

    block = tm.load_block(folder, 1)
    router = replace(block.router, weight=block.router.weight.astype("float32"))
    source = nnx.Dict(moe=MoeBlock(replace(block, router=router)), scale=nnx.Param(router.weight))
    model = blank(source)
    states = [jax.tree.map(align, each) for each in (export_state(source), source.moe.state_dict())]
    import_state(model, states[0])
    model.moe.load_state_dict(states[1])
    for array in jax.tree.leaves(states):
        array[...] = 0
    assert_same(model, source)


def test_orbax_does_not_round_scales_unnoticed(tmp_path):
    source, model = (
        MoeBlock(
            tm.load_block(Checkpoint("mixtral", Integers(scale_dtype=dtype)).save(tmp_path), 1)
        )
        for dtype in (np.float16, BF16)
    )
    with pytest.raises(
        ValueError, match=r"scales\.dtype is 'float16' in the state, but 'bfloat16'"
    ):
        carry_over(source, model, tmp_path / "saved")


def test_a_wrong_state_is_named_and_changes_nothing(folder):
    source = Model(folder)
    state, model = export_state(source), blank(source)
    order, codes = "layers.0.experts.gate.order", "head.weight.codes"
    for changed, message in (
        (state | {"other": np.ones(1)}, "state has an unknown other"),
        ({n: a for n, a in state.items() if n != order}, f"state lacks {order}"),
        (state | {order: state[order] * 0}, f"{order} must hold each column's index once"),
        (state | {codes: state[codes][:, :16]}, f"{codes} must have shape"),
        (state | {"scale": np.ones(3)}, r"scale must have shape \[4\]"),
    ):
        with pytest.raises(ValueError, match=message):
            import_state(model, changed)
    with pytest.raises(TypeError, match="scale must be a JAX or NumPy array, not list"):
        import_state(model, state | {"scale": [1.0] * 4})
    assert_same(model, blank(source))


def test_no_array_is_left_out_of_a_state(folder):
    weight, model = tm.load_weight(folder, DENSE), nnx.Dict(table=nnx.Variable(np.zeros(2, "f4")))
    import_state(model, {"table": np.ones(2, "f4")})
    assert model.table.get_value().tolist() == [1, 1]
    for value, message in (
        (np.ones(2), "extra would not be saved"),
        (nnx.data(weight), r"extra\._packed\.\w+ would not be saved"),
        (nnx.Variable(weight), "extra must hold an array, not Weight"),
    ):
        with pytest.raises(TypeError, match=message):
            export_state(nnx.Dict(extra=value))
