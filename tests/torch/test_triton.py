"""The manual's Triton activation between the GEMMs, in one `torch.compile` graph."""

import os
import subprocess
import sys
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.utils import run_and_get_code

import twinmoe.torch as tm
from tests.support.examples import load_definitions
from tests.support.harness import Torch, tree_map
from tests.support.stage_cases import STAGES, check_output, make_case

needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="needs triton")


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def load_example():
    return load_definitions("@triton.jit")


def check_layer(layer, device, tokens, dtype="bfloat16"):
    check_output(Torch(device).run(layer, *make_case(tokens, dtype)), tokens, dtype)


def check_interpreted():
    with torch.compiler.set_stance("force_eager"):
        check_layer(load_example()["layer"], "cpu", 12, "float16")


@needs_triton
def test_matches_the_oracle(device):
    if device == "cuda":
        layer = load_example()["layer"]
        for tokens in 12, 5:  # the second graph takes any number
            check_layer(layer, device, tokens)
        return
    # The interpreter is chosen at import, does not round to bfloat16, and cannot be traced.
    subprocess.run(
        [sys.executable, "-c", f"import {__name__} as tests; tests.check_interpreted()"],
        env=os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(sys.path)},
        check=True,
    )


@needs_triton
def test_the_kernel_compiles_for_hopper(tmp_path, monkeypatch):
    import triton
    from triton.backends.compiler import GPUTarget

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    signature = {"gate_up": "*bf16", "out": "*bf16", "width": "i32", "BLOCK": "constexpr"}
    source = triton.compiler.ASTSource(load_example()["squared_reglu"], signature, {"BLOCK": 512})
    assert triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["cubin"]


@needs_triton
def test_one_graph_holds_the_stages_and_the_kernel(monkeypatch):
    import triton
    from triton.backends.compiler import GPUTarget

    if not torch.cuda.is_available():  # tracing asks for a GPU, but does not use it
        driver = SimpleNamespace(get_current_target=lambda: GPUTarget("cuda", 90, 32))
        monkeypatch.setattr(triton.runtime.driver, "_active", driver)
        monkeypatch.setattr("torch.utils._triton.has_triton", lambda: True)
    graphs = []

    def record(graph, _):
        graphs.append(graph.graph)
        return lambda *_: (torch.empty(0),)  # the kernel cannot run on the CPU

    layer = load_example()["layer"].__wrapped__
    compiled = torch.compile(layer, fullgraph=True, backend=aot_autograd(fw_compiler=record))
    for tokens in 12, 5:
        x, experts, ids, weights = tree_map(Torch("cpu").put, make_case(tokens))
        for tensor in x, ids, weights:
            torch._dynamo.mark_dynamic(tensor, 0)
        compiled(x, experts, ids, weights)
    (graph,) = graphs
    targets = [str(node.target) for node in graph.nodes if node.op == "call_function"]
    once = STAGES[1:]  # only JAX sorts twice
    assert [stage for t in targets for stage in set(STAGES) if stage in t] == once
    # Were the kernel thought to write its input, that would be cloned too.
    (kernel,) = (node for node in graph.nodes if "triton" in str(node.target))
    assert kernel.kwargs["tensors_to_clone"] == ["out"]


@pytest.mark.gpu
@needs_triton
def test_inductor_adds_no_kernel():
    arguments = tree_map(Torch("cuda").put, make_case(12))
    _, (code,) = run_and_get_code(load_example()["layer"], *arguments)
    # A copy would be a Triton kernel of Inductor's own, or a call of one of these.
    assert code.count("async_compile.triton(") == 1, code
    assert not any(call in code for call in (".copy_(", ".clone(", "aten.clone.default(")), code


def test_the_stages_compile_around_an_activation_in_torch(device):
    @torch.compile(fullgraph=True, backend="aot_eager")
    def layer(x, experts, ids, weights):
        grouped, counts, rows = tm.group_tokens(x, ids, experts.num_experts)
        gate, up = tm.grouped_matmul(grouped, experts, counts, "gate_up").float().chunk(2, dim=1)
        activated = (gate.relu().square() * up).to(x.dtype)
        outputs = tm.grouped_matmul(activated, experts, counts, "down")
        return tm.combine_tokens(outputs, rows, weights)

    check_layer(layer, device, 12)
