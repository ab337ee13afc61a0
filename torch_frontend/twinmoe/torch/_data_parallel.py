"""Has DDP treat packed weights as it does frozen parameters, which it broadcasts only at the start.

It would broadcast buffers before every step, and these are most of a model. Only the outermost
module can list exceptions, and that one is not ours, so they are added to the wrapper itself.
"""

from functools import partial
from typing import Any

import torch
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel


def _on_new_submodule(kind: type[Module], parent: Module, _: str, child: Module | None) -> None:
    if not isinstance(parent, DistributedDataParallel) or child is None:
        return
    names = [
        name
        for prefix, module in child.named_modules()
        if isinstance(module, kind)
        for name, _ in module.named_buffers(prefix, recurse=False)
    ]
    if not names:
        return

    def ignore(wrapper: Any, _: Any) -> None:
        wrapper.parameters_to_ignore.update(names)
        # DDP renews this list only after deciding to broadcast, and would fail on an empty one.
        wrapper.modules_buffers = [
            tensor
            for name, tensor in child.named_buffers()
            if name not in wrapper.parameters_to_ignore
        ]
        handle.remove()

    # Not at once, since the wrapper is still being made and has its first broadcast to do.
    handle = parent.register_forward_pre_hook(torch.compiler.disable(ignore))  # type: ignore[no-untyped-call]


def broadcast_once(kind: type[Module]) -> None:
    """Applies to the buffers of all modules of this class."""
    hook = partial(_on_new_submodule, kind)
    torch.nn.modules.module.register_module_module_registration_hook(hook)
