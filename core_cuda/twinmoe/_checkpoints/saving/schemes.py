"""How a compressed-tensors config describes the weights that are saved."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from twinmoe._specs import E4M3
from twinmoe._weights.formats import FORMATS, GROUP_STEP

_FLOAT_INPUTS = {"type": "float", "symmetric": True}
# "local": the global scale is stored, and each group's own is found at run time.
_NVFP4_INPUTS = _FLOAT_INPUTS | {
    "num_bits": 4,
    "strategy": "tensor_group",
    "group_size": 16,
    "dynamic": "local",
    "scale_dtype": f"torch.{E4M3}",
}
_FP8_INPUTS = _FLOAT_INPUTS | {"num_bits": 8, "dynamic": True}


@dataclass(frozen=True)
class Scheme:
    """A format as it is saved.

    Attributes:
        rows: how many share a scale, None being all.
        ordered: it has act-order.
        inputs: it declares that its inputs are quantized, as its weights are.
    """

    format: str
    rows: int | None
    group_size: int | None
    ordered: bool = False
    inputs: bool = False

    def _describe_weights(self) -> dict[str, Any]:
        kind = FORMATS[self.format]
        weights: dict[str, Any] = {
            "type": "int" if self.format.startswith("int") else "float",
            "num_bits": 32 // kind.per_element,
            "symmetric": not kind.has_zeros,
        }
        if self.rows is None:
            weights |= {"strategy": "tensor"}
        elif self.rows > 1:
            weights |= {"strategy": "block", "block_structure": [self.rows, self.group_size]}
        elif self.group_size:
            strategy = "tensor_group" if kind.has_global_scales else "group"
            weights |= {"strategy": strategy, "group_size": self.group_size}
        else:
            weights |= {"strategy": "channel"}
        if self.ordered:
            weights["actorder"] = "group"
        if self.format.endswith("fp4"):
            weights["scale_dtype"] = f"torch.{E4M3 if self.format == 'nvfp4' else 'uint8'}"
        return weights

    def describe(self) -> dict[str, Any]:
        """An entry of `config_groups`, without its targets."""
        layout, inputs = "pack-quantized", _NVFP4_INPUTS
        if self.format.endswith("fp4"):
            layout = f"{self.format}-pack-quantized"
        elif self.format.startswith("fp8"):
            layout = "float-quantized" if self.inputs else "naive-quantized"
            groups = {"strategy": "group", "group_size": self.group_size}
            inputs = _FP8_INPUTS | (groups if self.group_size else {"strategy": "token"})
        group = {"format": layout, "weights": self._describe_weights()}
        return group | {"input_activations": inputs} if self.inputs else group


def choose_group_size(
    format: str, rows: int | None, sizes: Sequence[int | None], widths: Sequence[int]
) -> int | None:
    """One for matrices of these group `sizes` and inputs. Only blocks may be cut short."""
    if sizes[0] is None or format == "nvfp4":
        return sizes[0]
    size = math.gcd(*filter(None, sizes), *(widths if rows == 1 else ()))
    if size < GROUP_STEP:
        raise ValueError(
            f"compressed-tensors has no short groups, so {format} in groups needs sizes that "
            f"{GROUP_STEP} divides, not {list(widths)}; save the module's state_dict() instead"
        )
    return size


def describe_quantization(
    targets: Mapping[Scheme, Sequence[str]], ignored: Collection[str] = ()
) -> dict[str, Any]:
    """The config's entry, if anything is quantized."""
    groups = [
        {"targets": list(names), **scheme.describe()}
        for scheme, names in targets.items()
        if scheme.format != "unquantized"
    ]
    if not groups:
        return {}
    layout, *others = {group["format"] for group in groups}
    settings = {
        "quant_method": "compressed-tensors",
        "format": "mixed-precision" if others else layout,
        "quantization_status": "compressed",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
    }
    return {"quantization_config": settings | ({"ignore": list(ignored)} if ignored else {})}
