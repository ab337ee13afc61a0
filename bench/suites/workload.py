"""Random batches and weights, and the dense float32 layer that says what they should give."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from bench.suites.cases import FORMAT_BYTES, AnyCase, Case, Settings

# Expert e is a copy of expert e % DISTINCT, at its own address: gigabytes are then made in
# milliseconds. The count is odd so that an expert index wrong by a power of two fails the check.
DISTINCT = 3
E4M3_CODED = "fp8_block", "unquantized"  # the second's weights are made like the first's


class Batch(NamedTuple):
    x: Tensor
    ids: Tensor
    weights: Tensor


class Extras(NamedTuple):
    """What a layer has beside its weights, under the names that `quantize_experts` takes."""

    gate_bias: Tensor | None = None
    up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    hidden_act: str = "silu"
    clamp: float | None = None


NO_EXTRAS = Extras()


class Dense(NamedTuple):
    """The distinct experts in float32: [DISTINCT, 2I, H] with gate first, and [DISTINCT, H, I]."""

    gate_up: Tensor
    down: Tensor
    extras: Extras = NO_EXTRAS


def dtype_of(settings: Settings) -> torch.dtype:
    return {"bfloat16": torch.bfloat16, "float16": torch.float16}[settings.dtype]


def make_batches(case: Case, tokens: int, settings: Settings) -> list[Batch]:
    """The same batches on every call. Small ones come in numbers, to outgrow L2 together."""
    device, dtype = settings.device, dtype_of(settings)
    generator = torch.Generator(device).manual_seed(tokens)

    def batch() -> Batch:
        scores = torch.rand(tokens, case.experts, generator=generator, device=device)
        if settings.routing == "zipf":
            # The largest u^(1 / weight) are a weighted draw without replacement.
            scores **= 1 + torch.randperm(case.experts, generator=generator, device=device)
        elif settings.routing == "same":
            scores = scores[:1].expand_as(scores)
        best = scores.topk(case.top_k)
        x = torch.randn(tokens, case.hidden, generator=generator, device=device, dtype=dtype)
        return Batch(x, best.indices.int(), best.values.softmax(-1))

    count = 2 if tokens > 512 else 8 if tokens > 8 else 32
    return [batch() for _ in range(count)]


def floor_us(case: Case, tokens: int, settings: Settings) -> float:
    batches = make_batches(case, tokens, settings)
    touched = sum(len(set(batch.ids.flatten().tolist())) for batch in batches) / len(batches)
    return case.floor_us(tokens, touched)


@dataclass(frozen=True)
class Matrix:
    """One projection of the distinct experts: (value of code - zero) * scale * global_scale.

    All rows share their scales and zero points, so a kernel's private order of those is immaterial.

    Attributes:
        codes: uint8 [DISTINCT, N, K].
        scales: float32 [DISTINCT, 1, groups], exact in E4M3.
        zeros: uint8 like `scales`, for the integer formats.
        global_scale: a power of two.
    """

    format: str
    codes: Tensor
    scales: Tensor
    zeros: Tensor | None
    global_scale: float

    @property
    def bits(self) -> int:
        return int(8 * FORMAT_BYTES[self.format][0])

    def words(self) -> Tensor:
        """The codes packed along K into int32, low field first."""
        codes = self.codes if self.bits == 8 else pack_nibbles(self.codes)
        return codes.view(torch.int32)

    def dense(self) -> Tensor:
        if self.format in E4M3_CODED:
            values = self.codes.view(torch.float8_e4m3fn).float()
        elif self.format in ("nvfp4", "mxfp4"):
            e2m1 = self.scales.new_tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
            values = torch.cat([e2m1, -e2m1])[self.codes.int()]
        else:
            values = self.codes.float()
        groups = values.view(*values.shape[:2], self.scales.shape[2], -1)
        if self.zeros is not None:
            groups -= self.zeros[..., None]
        groups *= self.scales[..., None] * self.global_scale
        return values


class Weights(NamedTuple):
    gate_up: Matrix
    down: Matrix

    def dense(self) -> Dense:
        return Dense(self.gate_up.dense(), self.down.dense())


def pack_nibbles(codes: Tensor) -> Tensor:
    return codes[..., 0::2] | (codes[..., 1::2] << 4)


def make_matrix(case: AnyCase, shape: tuple[int, int, int], generator: torch.Generator) -> Matrix:
    """Uniform codes, since power and so clock speed depend on the data, scaled for unit gain."""
    count, rows, columns = shape
    groups = columns // case.group_size

    def draw(low: int, high: int, *sizes: int) -> Tensor:
        values = torch.empty(count, *sizes, dtype=torch.uint8, device=generator.device)
        return values.random_(low, high, generator=generator)

    if case.format in E4M3_CODED:
        # Without the exponent's top bit a code is below 2, and never NaN.
        codes, typical = draw(0, 256, rows, columns) & 0xBF, 0.5
    elif case.format == "int8":
        codes, typical = draw(0, 256, rows, columns), 64.0
    else:
        codes, typical = draw(0, 16, rows, columns), 4.0
    zero_range = {"int4": (8, 9), "int4_asym": (6, 10), "int8": (128, 129)}.get(case.format)
    scales = draw(8, 16, 1, groups).float() / 8
    return Matrix(
        case.format,
        codes,
        scales=scales.round() if case.format == "mxfp4" else scales,  # to a power of two
        zeros=draw(*zero_range, 1, groups) if zero_range else None,
        global_scale=2.0 ** -math.ceil(math.log2(typical * math.sqrt(columns))),
    )


def make_weights(case: Case, device: str) -> Weights:
    generator = torch.Generator(device).manual_seed(0)
    return Weights(
        make_matrix(case, (DISTINCT, 2 * case.intermediate, case.hidden), generator),
        make_matrix(case, (DISTINCT, case.hidden, case.intermediate), generator),
    )


def make_extras(case: Case, settings: Settings) -> Extras:
    generator = torch.Generator(settings.device).manual_seed(1)

    def bias(width: int) -> Tensor | None:
        values = torch.randn(DISTINCT, width, generator=generator, device=settings.device)
        return values.div(2).to(dtype_of(settings)) if case.biased else None

    gate, up, down = map(bias, (case.intermediate, case.intermediate, case.hidden))
    return Extras(gate, up, down, case.hidden_act, case.clamp)


def fill_experts(stack: Tensor, distinct: Tensor) -> Tensor:
    """Copies the distinct experts, broadcast and cast as needed, over a whole stack."""
    for index, expert in enumerate(distinct):
        stack[index :: len(distinct)] = expert
    return stack


def tile(distinct: Tensor, experts: int) -> Tensor:
    return fill_experts(distinct.new_empty(experts, *distinct.shape[1:]), distinct)


def relative_distance(y: Tensor, want: Tensor) -> float:
    return float(torch.dist(y.float(), want) / want.square().sum().sqrt())


def run_expert(x: Tensor, dense: Dense, index: int) -> Tensor:
    def add(values: Tensor, bias: Tensor | None) -> Tensor:
        return values if bias is None else values + bias[index]

    extras = dense.extras
    gate, up = (x @ dense.gate_up[index].T).chunk(2, dim=1)
    gate, up = add(gate, extras.gate_bias), add(up, extras.up_bias)
    if extras.clamp is not None:
        gate, up = gate.clamp(max=extras.clamp), up.clamp(-extras.clamp, extras.clamp)
    if extras.hidden_act == "swiglu_oai":
        activated = gate * torch.sigmoid(1.702 * gate) * (up + 1)
    else:
        activated = torch.nn.functional.silu(gate) * up
    return add(activated @ dense.down[index].T, extras.down_bias)


def relative_error(y: Tensor, batch: Batch, dense: Dense) -> float:
    """The relative L2 distance from `y` to the float32 layer's output."""
    x = batch.x.float()
    want = torch.zeros_like(x)
    for index in range(len(dense.down)):
        share = (batch.weights * (batch.ids % DISTINCT == index)).sum(1, keepdim=True)
        want += share * run_expert(x, dense, index)
    return relative_distance(y, want)
