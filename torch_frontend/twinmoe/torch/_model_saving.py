"""`save_pretrained` and `num_parameters` of a transformers model with packed layers."""

# Much of transformers has no annotations.
# mypy: allow-untyped-calls

import copy
from collections.abc import Collection, Iterator
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.utils.hub import convert_file_size_to_int

from torch import Tensor, nn
from twinmoe._checkpoints.files import Location
from twinmoe._checkpoints.saving.model import READERS, PackedLayers, check_traits, list_traits
from twinmoe._checkpoints.sources import check_finite
from twinmoe._checkpoints.writing import check_destination, drafting, write_shards
from twinmoe._host import Host
from twinmoe._progress import ProgressBar
from twinmoe._specs import check_choice
from twinmoe._weights import Weight
from twinmoe.torch._binding import call
from twinmoe.torch._load import to_numpy
from twinmoe.torch._model_guards import refuse_packed_targets, refuse_steered_beams
from twinmoe.torch._model_layers import ModelLayer
from twinmoe.torch._model_origin import Origin, Place
from twinmoe.torch._stand_ins import refuse_merging

# transformers' other options, with the values under which they ask for nothing.
_IDLE_OPTIONS = {
    "distributed_checkpoint": False,
    "push_to_hub": False,
    "safe_serialization": True,
    "save_original_format": True,
    "save_peft_format": True,
    "state_dict": None,
    "token": None,
    "variant": None,
}


def _add_packed(
    layers: PackedLayers[Tensor], name: str, module: Any, place: Place
) -> dict[str, Tensor]:
    """Gives the plain tensors that the module holds besides."""
    if module.group is not None:
        raise ValueError("a model that was loaded with group= cannot be saved: it lacks experts")
    tree = module._tree()
    check_traits(name, tree, place.traits)
    if isinstance(tree, Weight):
        layers.add_dense(tree, {"weight": place.module}, {"weight": name})
        return {}
    layers.add_routed(tree.experts, place.module, place.spelled, place.stacked)
    if tree.shared:
        layers.add_dense(tree.shared, place.shared, place.aliases)
    gates = {}
    for role, (stored, shape) in place.gates.items():
        tensor = getattr(tree if role == "shared_gate" else tree.router, role).reshape(shape)
        gates[stored] = tensor.long() if role == "table" else tensor  # as transformers has it
        host = to_numpy(tensor)
        check_finite(f"the model's {stored}", host, host.dtype.name)
    return gates


def _rename_plain(model: Any, origin: Origin, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Leaves out a tensor that the checkpoint did not have either, if loading will tie it again."""
    renamed = {origin.renamed[name]: each for name, each in state.items() if name in origin.renamed}
    written = set(map(id, renamed.values()))
    ties = model.get_expanded_tied_weights_keys(all_submodels=True)
    implied = {name for name in chain(ties, ties.values()) if id(state.get(name)) in written}
    others = {
        n: t.detach() for n, t in state.items() if n not in implied and n not in origin.renamed
    }
    converted: dict[str, Tensor] = revert_weight_conversion(model, others)
    return renamed | converted


def _split_model(model: Any, origin: Origin) -> tuple[PackedLayers[Tensor], dict[str, Tensor]]:
    """The packed layers, and the plain tensors under the checkpoint's names."""
    layers = PackedLayers(call, to_numpy, model.config.model_type)
    gates: dict[str, Tensor] = {}
    state: dict[str, Tensor] = {}
    added = []
    for name, module in model.named_modules(remove_duplicate=False):
        if not isinstance(module, ModelLayer):
            module._save_to_state_dict(state, f"{name}." if name else "", keep_vars=True)
        elif name in origin.places:
            gates |= _add_packed(layers, name, module, origin.places[name])
        else:
            added.append(name)
    if added := added + [name for name in state if name not in origin.tensors]:
        raise ValueError(
            f"{added[0]} cannot be saved, as the model did not have it when it was loaded; merge "
            "or unload any adapter first"
        )
    return layers, _rename_plain(model, origin, state) | gates


def _write_configs(model: Any, draft: Path, quantization: dict[str, Any]) -> None:
    config = copy.deepcopy(model.config)
    for key in "quantization_config", "auto_map":  # the second names code that is not saved
        for each in config, config.get_text_config():
            vars(each).pop(key, None)
    if model._logits_in_training:
        config.get_text_config().output_router_logits = True
    if isinstance(model.get_output_embeddings(), ModelLayer):  # which is tied to nothing
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    config.update({"architectures": [type(model).__name__], "dtype": model.dtype, **quantization})
    config.save_pretrained(draft)
    # Its own method refuses settings that real checkpoints have, as a temperature without sampling.
    model.generation_config.to_json_file(
        draft / "generation_config.json", keys_to_pop=["compile_config"]
    )


def _read_limit(max_shard_size: int | str) -> int:
    try:
        if (limit := convert_file_size_to_int(max_shard_size)) > 0:
            return int(limit)
    except (AttributeError, ValueError):
        pass
    raise ValueError(f"max_shard_size must be bytes, or such as '5GB', not {max_shard_size!r}")


def _save(model: Any, origin: Origin, folder: Path, limit: int, readers: Collection[str]) -> None:
    layers, plain = _split_model(model, origin)
    layers.check_readers(readers)
    matrices = (name for name, each in plain.items() if each.ndim == 2)
    ignored = [name.removesuffix(".weight") for name in matrices if name.endswith(".weight")]
    with (
        drafting(folder, shared=True) as draft,
        ProgressBar("Saving", model.get_memory_footprint()) as bar,
    ):

        def tensors() -> Iterator[tuple[str, Host]]:
            for name, array in chain(
                ((n, to_numpy(t)) for n, t in plain.items()), layers.tensors()
            ):
                yield name, array
                bar.update(array.nbytes)

        _write_configs(model, draft, layers.describe(ignored))
        write_shards(draft, tensors(), limit)


@cache
def _extend(base: Any) -> Any:
    """A subclass: methods set on a model would be a cycle, which keeps its memory past `del`."""

    class Packed(base):  # type: ignore[misc]
        def __setattr__(self, name: str, value: Any) -> None:
            if name == "peft_config":
                refuse_packed_targets(self)
            super().__setattr__(name, value)

        def named_modules(self, *args: Any, **kwargs: Any) -> Any:
            refuse_merging(super().named_modules())
            return super().named_modules(*args, **kwargs)

        def train(self, mode: bool = True) -> Any:
            if vars(self).get("_logits_in_training"):
                self.config.get_text_config().output_router_logits = mode
            return super().train(mode)

        def generate(self, *args: Any, **kwargs: Any) -> Any:
            if vars(self).get("_logits_in_training"):  # whose loss fails on a cached sequence
                kwargs.setdefault("output_router_logits", False)
            return super().generate(*args, **kwargs)

        def _beam_search(self, *args: Any, **kwargs: Any) -> Any:
            refuse_steered_beams(self)
            return super()._beam_search(*args, **kwargs)

        def num_parameters(self, only_trainable: bool = False, *args: Any, **kwargs: Any) -> Any:
            packed = 0 if only_trainable else vars(self).get("_packed_parameters", 0)
            return super().num_parameters(only_trainable, *args, **kwargs) + packed

        def save_pretrained(
            self,
            save_directory: Location,
            is_main_process: bool = True,
            *,
            max_shard_size: int | str = "5GB",
            readers: Collection[str] = READERS,
            **options: Any,
        ) -> None:
            """Writes a compressed-tensors checkpoint, or if one is loaded only the adapter.

            A model that one of `readers` is known to misread is refused.
            """
            if isinstance(readers, str) or not isinstance(readers, Collection):
                raise TypeError(f"readers must be a list of names, not {type(readers).__name__}")
            for reader in readers:
                check_choice("each of readers", reader, READERS)
            if "_packed_parameters" not in vars(self) or self._hf_peft_config_loaded:
                options["max_shard_size"] = max_shard_size
                super().save_pretrained(save_directory, is_main_process, **options)
                return
            if self._origin is None:
                raise ValueError("a part of a model with packed layers cannot be saved on its own")
            for name, value in options.items():
                if name not in _IDLE_OPTIONS or value is not _IDLE_OPTIONS[name]:
                    raise ValueError(f"{name} is not supported by twinmoe's save_pretrained")
            limit = _read_limit(max_shard_size)
            if is_main_process:
                folder = check_destination(save_directory, "save_directory", shared=True)
                _save(self, self._origin, folder, limit, readers)

    # transformers finds what it knows of a class by these.
    for name in "__module__", "__name__", "__qualname__":
        setattr(Packed, name, getattr(base, name))
    return Packed


def make_saveable(model: nn.Module, origin: Origin) -> None:
    for name, place in origin.places.items():
        packed: Any = model.get_submodule(name)
        place.traits = list_traits(packed._tree())
    for prefix, part in model.named_modules():
        own = [
            p for name, p in origin.places.items() if name.startswith(prefix + "." * bool(prefix))
        ]
        if own and isinstance(part, PreTrainedModel):
            base: Any = type(part)
            part.__class__ = _extend(base)
            count = sum(place.parameters for place in own)
            vars(part).update(_packed_parameters=count, _origin=origin if part is model else None)
