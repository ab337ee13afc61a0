"""The manual's Pallas activation between the GEMMs: interpreted on the CPU, compiled on a GPU."""

import re

import jax
import numpy as np
import pytest

from tests.support.examples import load_definitions
from tests.support.jax_cases import default_device  # noqa: F401
from tests.support.pallas_cases import lower_for_h100, mosaic_interpreter  # noqa: F401
from tests.support.stage_cases import STAGES, check_output, make_case

CALLS = r"custom.call(?: @|_target=)\"?[\w$.]*?(?:twinmoe_(\w+)|(mosaic_gpu))"


@pytest.fixture(scope="module")
def layer():
    return load_definitions("def activate(gate_up, interpret)")["layer"]


def find_calls(text):
    """As in STAGES, which names the user's kernel after torch's."""
    return [ours or "triton" for ours, _ in re.findall(CALLS, text)]


@pytest.mark.parametrize(("tokens", "dtype"), [(5, "bfloat16"), (2, "float16")])
def test_matches_the_oracle(device, layer, tokens, dtype):
    arguments = jax.device_put(make_case(tokens, dtype))
    with jax.transfer_guard("allow" if device == "cpu" else "disallow"):  # the interpreter's
        y = layer(*arguments, interpret=device == "cpu")
    check_output(np.asarray(y), tokens, dtype)


def test_it_lowers_to_one_program_for_the_gpu(layer):
    text = lower_for_h100(layer, *make_case(12))
    assert sorted(find_calls(text)) == sorted(STAGES)
    assert set(re.findall(r"stablehlo\.(\w+)", text)) == {"custom_call"}


@pytest.mark.gpu
def test_the_compiled_program_stays_on_the_device(layer):
    text = layer.lower(*jax.device_put(make_case(12), jax.devices("cuda")[0])).compile().as_text()
    assert not re.search(r"_target=\S*callback| (send|recv|infeed|outfeed)\(", text)
    assert find_calls(text) == STAGES, text
    # None of these moves data. A copy, a slice or a transpose would be a `copy` or a `fusion`.
    free = {"parameter", "tuple", "get-tuple-element", "bitcast", "call"}
    opcodes = set(re.findall(r"^ +(?:ROOT )?\S+ = .*? ([a-z][a-z-]*)\(", text, re.MULTILINE))
    assert opcodes - free == {"custom-call"}, text
