"""A torch that lacks one of its private names still runs every call, through the dispatcher."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import twinmoe.torch as tm
from tests.support.torch_cases import assert_same, make_block, make_inputs
from twinmoe.torch import _private

_PROGRAM = """
import sys, pytest, torch
from torch.autograd import forward_ad

with pytest.MonkeyPatch.context() as patch:  # only meanwhile, as torch itself still needs them
    patch.delattr(torch._C, "_dispatch_tls_local_include_set")
    patch.delattr(torch.library, "_register_effectful_op")
    import twinmoe.torch as tm
from tests.support.torch_cases import make_block, make_inputs
from twinmoe.torch import _private

assert _private.EAGER is _private.AUTOGRAD is _private.EFFECTS is None
device, path = sys.argv[1:]
x, block = make_inputs(device)[0], make_block(device)
(dx,) = torch.autograd.grad(tm.moe_block(leaf := x.clone().requires_grad_(), block).sum(), leaf)
torch.save([dx, *(tm.moe_block(given, block) for given in (x, x.mT.contiguous().mT))], path)
with forward_ad.dual_level(), pytest.raises(RuntimeError, match="moe_block has no gradient"):
    tm.moe_block(forward_ad.make_dual(x, x), block)
x.untyped_storage().resize_(0)
with pytest.raises(ValueError, match="x needs"):
    tm.moe_block(x, block)
"""


def test_this_torch_has_them_all():
    assert None not in (_private.EAGER, _private.AUTOGRAD, _private.EFFECTS, _private.COLLECTIVES)


def test_calls_work_without_them(device, tmp_path):
    command = [sys.executable, "-c", _PROGRAM, device, tmp_path / "y.pt"]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)
    want = tm.moe_block(x := make_inputs(device)[0].requires_grad_(), make_block(device))
    assert_same(torch.load(tmp_path / "y.pt"), [*torch.autograd.grad(want.sum(), x), want, want])


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (torch._C._dynamo.guards, "TensorGuards"),
        (torch._C._dynamo.guards, "_empty_strided_cpu"),
        (torch._C, "_len_torch_dispatch_stack"),
        (torch.autograd.profiler, "_is_profiler_enabled"),
        (torch.autograd.forward_ad, "_current_level"),
    ],
)
def test_one_missing_name_turns_the_cached_launch_off(owner, name, monkeypatch):
    monkeypatch.delattr(owner, name)
    assert _private._if_present(_private.Eager) is None


def test_they_are_in_one_module():
    private = re.compile(
        r"(?<!twinmoe\.)\b(torch|dist|forward_ad)(\.(?!ops\b)\w+)*\._[a-zA-Z]"
        r"|^\s*from torch\S* import (.*, )?_",
        re.MULTILINE,
    )
    folder = Path(_private.__file__).parent
    users = [path.name for path in folder.glob("*.py") if private.search(path.read_text())]
    assert users == ["_private.py"]
