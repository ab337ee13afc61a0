"""The transformers quantizer that keeps packed layers out of transformers' own loading."""

# Much of transformers has no annotations.
# mypy: allow-untyped-calls

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from transformers.quantizers.auto import register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

import torch
from torch import Tensor
from twinmoe._checkpoints.model import estimate_bytes
from twinmoe.torch._packing_plan import Pending

METHOD = "twinmoe"


@dataclass
class Settings(QuantizationConfigMixin):
    """`folder` is where the checkpoint lies, and `overrides` replace keys of its config.

    `prepare` is given the model while it is without weights.
    """

    quant_method: Any
    folder: str
    overrides: dict[str, Any]
    quantize: str | None
    group_size: int | None
    prepare: Callable[[Any], None] | None = None


@register_quantizer(METHOD)
class Quantizer(HfQuantizer):
    quantization_config: Settings
    is_trainable = True
    is_compileable = True

    def __init__(self, settings: Settings, **options: Any) -> None:
        # Taken out, since the settings become part of the model's config, which is JSON.
        self._prepare = vars(settings).pop("prepare", None)
        super().__init__(settings, **options)

    def is_serializable(self) -> bool:
        return False

    def validate_environment(self, device_map: Any = None, **_: Any) -> None:
        places = list(device_map.values()) if isinstance(device_map, dict) else []
        if "disk" in places or ("cpu" in places and set(places) != {"cpu"}):
            raise ValueError(
                "device_map would offload layers to the CPU or the disk, which packed weights do "
                "not support; the model must fit on the GPUs, or be wholly on the CPU"
            )

    def update_dtype(self, dtype: torch.dtype) -> torch.dtype:
        if dtype not in (torch.bfloat16, torch.float16):
            raise ValueError(f"the model would run in {dtype}; pass dtype='bfloat16' or 'float16'")
        return dtype

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        """Lets device_map="auto" plan with the packed sizes."""
        module = model.get_submodule(param_name.rpartition(".")[0])
        return estimate_bytes(module.stored) if isinstance(module, Pending) else param.itemsize

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        if self._prepare:
            self._prepare(model)
        self._prepare = None  # it holds the checkpoint's files open
