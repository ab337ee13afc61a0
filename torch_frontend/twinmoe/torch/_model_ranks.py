"""`generate` for a model whose experts are spread over ranks.

Every pass through the model needs all ranks, but each has prompts of its own and stops when they
are done. So ranks agree before each pass whether any still works, and those that do not run one
idle token. transformers' `synced_gpus` would do that only in the default group, and with the real
cache, which a finished rank would overrun.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
import torch.distributed as dist
from twinmoe.torch._model_layers import ModelLayer


def _refuse_drafting(model: Any, options: dict[str, Any]) -> None:
    """A draft passes through other layers than the model does, and each rank drafts as it likes."""
    key, assistant = "assistant_early_exit", options.get("assistant_model")
    configs = options.get("generation_config"), model.generation_config
    if options.get(key) or any(getattr(config, key, None) for config in configs):
        raise ValueError(f"{key} is not supported by a model over ranks")
    if assistant and any(isinstance(m, ModelLayer) and m.group for m in assistant.modules()):
        raise ValueError("assistant_model must be loaded without a group")


class _Passes:
    """`layers` are the model's MoE layers, in the order in which they run."""

    def __init__(self, model: Any, layers: list[Any]) -> None:
        self._model, self._layers, self._first = model, layers, layers[0]
        self._idle = self._within = False
        layers[0].register_forward_pre_hook(self._begin)
        layers[-1].register_forward_hook(self._end)

    def _any_works(self, works: bool) -> bool:
        flag = torch.tensor([int(works)], device=self._model.device)
        dist.all_reduce(flag, dist.ReduceOp.MAX, self._first.find_group())
        return bool(flag)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _begin(self, *_: object) -> None:
        self._within = True
        if not self._idle:
            self._any_works(True)

    def _end(self, *_: object) -> None:
        self._within = False

    @torch.no_grad()
    def _serve_others(self) -> None:
        token = torch.zeros(1, 1, dtype=torch.int64, device=self._model.device)
        steered = {each: vars(each).pop("steering", None) for each in self._layers}  # no real token
        self._idle = True
        try:
            while self._any_works(False):
                self._model.get_decoder()(input_ids=token, use_cache=False)
        finally:
            self._idle = False
            for layer, steering in steered.items():
                layer.steering = steering

    def keep_in_step(self, generate: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(generate)
        def in_step(*args: Any, **kwargs: Any) -> Any:
            self._within = False
            try:
                _refuse_drafting(self._model, kwargs)
                result = generate(*args, **kwargs)
            except Exception:
                if not self._within:  # or the others are in the middle of a pass
                    self._serve_others()
                raise
            self._serve_others()
            return result

        return in_step


def spread(model: Any, layers: list[Any]) -> None:
    model.generate = _Passes(model, layers).keep_in_step(model.generate)
    model.hf_quantizer.is_compileable = False  # the sizes of its messages come from the data
