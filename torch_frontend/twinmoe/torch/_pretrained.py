"""Loads a whole transformers model. Importing this imports transformers."""

# Much of transformers has no annotations.
# mypy: allow-untyped-calls

import copy
import os
import weakref
from functools import partial
from typing import Any

import transformers
from packaging.version import Version

if Version(transformers.__version__).release < (5, 17):
    raise ImportError(f"transformers {transformers.__version__} is older than 5.17")

import torch
from torch import nn
from twinmoe._checkpoints import loading as _loading
from twinmoe._checkpoints.config import Config, find_config, read_model_configs
from twinmoe._checkpoints.dialects import ACTIVATION_TENSORS
from twinmoe._checkpoints.dialects.settings import find_declared
from twinmoe._checkpoints.families import FAMILIES, find_family, name_family
from twinmoe._checkpoints.files import Location
from twinmoe._checkpoints.model import StoredModel, count_stored_bytes
from twinmoe._checkpoints.routed import ONE_RANK, Ranks
from twinmoe._progress import ProgressBar
from twinmoe._specs import check_type
from twinmoe.torch import _model_files, _model_ranks
from twinmoe.torch._group import Group, GroupName
from twinmoe.torch._model_guards import guard
from twinmoe.torch._model_layers import ModelBlock, PackedExperts, take_over_wrapper
from twinmoe.torch._model_origin import Origin
from twinmoe.torch._model_saving import make_saveable
from twinmoe.torch._packing_plan import Pending, place_pending
from twinmoe.torch._quantizer import METHOD, Settings
from twinmoe.torch._router_logits import defer_router_logits, provide_router_logits
from twinmoe.torch._seam import is_seam

# Each would have transformers load or run something other than what twinmoe reads.
_REFUSED = (
    "adapter_kwargs",
    "config",
    "device_mesh",
    "distributed_config",
    "experts_implementation",
    "gguf_file",
    "ignore_mismatched_sizes",
    "key_mapping",
    "quantization_config",
    "state_dict",
    "text_config",
    "tp_plan",
    "tp_size",
    "trust_remote_code",
    "variant",
)


# Models behind the experts interface that cannot be loaded, with the reason.
_REFUSED_MODELS = {
    "diffusion_gemma": "its encoder and decoder are tied to one set of experts",
    "ernie4_5_vl_moe": "its checkpoint stores experts of two sizes, for text and images, as one",
}


def _has_family(text: Config, outer: Config) -> bool:
    return name_family(text, outer).word("model_type", "") in FAMILIES


def _check_seam(kind: Any, config: Any, outer: Config) -> None:
    """Before any weights are downloaded."""
    if not (reason := _REFUSED_MODELS.get(config.model_type)):
        with torch.device("meta"):
            if any(map(is_seam, kind(copy.deepcopy(config)).modules())):
                return
        reason = "it has no experts behind transformers' experts interface"
    raise ValueError(f"{outer.label('model_type')} is not supported: {config.model_type}: {reason}")


def _make_config(
    text: Config, outer: Config, options: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """transformers' config, without its quantization, and those of `options` that override it."""
    if _has_family(text, outer):
        find_family(name_family(text, outer))
    find_declared([text, outer])  # both refuse before any weights are downloaded
    outer.refuse("transformers_weights", "weights in a file of another name")
    values = {key: value for key, value in outer.values.items() if key != "quantization_config"}
    kind = outer.word("model_type")
    values["model_type"] = kind = "deepseek_v3" if kind == "kimi_k2" else kind  # its architecture
    if kind not in transformers.CONFIG_MAPPING:
        raise ValueError(f"{outer.label('model_type')} {kind!r} is unknown to transformers")
    config_class: Any = transformers.CONFIG_MAPPING[kind]
    config = config_class.from_dict(config_class._decode_special_floats(values))
    language = config.get_text_config()
    vars(language).pop("quantization_config", None)
    overrides = {
        key: value
        for key, value in options.items()
        if hasattr(language, key) and key not in ("dtype", "torch_dtype")
    }
    language.update(overrides)
    aliases = language.attribute_map
    return config, overrides | {aliases.get(key, key): value for key, value in overrides.items()}


def _find_class(config: Any) -> Any:
    text_only: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    with_images: Any = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    for classes in with_images, text_only:
        if type(config) in classes:
            return classes[type(config)]
    raise ValueError(f"model_type {config.model_type!r} has no model that generates text")


def _check_loaded(model: nn.Module, path: str, report: dict[str, Any]) -> None:
    """transformers only warns of these, and runs on with random or unscaled weights."""
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"{path}: tensor {missing[0]} is missing, or quantized where it cannot be")
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for name in sorted(report["unexpected_keys"]):
        parts = name.split(".")
        modules = (".".join(parts[:end]) for end in range(1, len(parts)))
        if parts[-1] not in ACTIVATION_TENSORS and any(
            f"{m}.weight" in parameters for m in modules
        ):
            raise ValueError(f"{path}: tensor {name} cannot be applied to its layer's plain weight")


def _load_pending(model: nn.Module, group: GroupName, batch_invariant: bool) -> None:
    layers = {name: each for name, each in model.named_modules() if isinstance(each, Pending)}
    total = sum(count_stored_bytes(each.stored) for each in layers.values())
    with ProgressBar("Loading packed layers", total) as bar:
        for name, pending in layers.items():
            module = pending.load(bar.update).eval()
            module.batch_invariant = batch_invariant
            module.group = None if group is None else weakref.ref(group)
            if hook := getattr(pending, "_hf_hook", None):  # it moves inputs between devices
                from accelerate.hooks import add_hook_to_module

                add_hook_to_module(module, hook)
            model.set_submodule(name, module)
            if isinstance(module, PackedExperts):
                parent, _, own = name.rpartition(".")
                hook = partial(take_over_wrapper, own)
                model.get_submodule(parent).register_forward_pre_hook(hook)


def _find_ranks(group: GroupName) -> Ranks:
    if group is None:
        return ONE_RANK
    checked = Group(group, None)
    return Ranks([checked.rank], checked.size)


def from_pretrained(
    location: Location,
    quantize: str | None,
    group_size: int | None,
    group: GroupName,
    batch_invariant: bool,
    options: dict[str, Any],
) -> Any:
    group_size, ranks = _loading.choose_group_size(quantize, group_size), _find_ranks(group)
    check_type("batch_invariant", batch_invariant, bool)
    for name in _REFUSED:
        if options.pop(name, None) not in (None, False):
            raise ValueError(f"{name} is not supported by twinmoe's from_pretrained")
    if "device" in options:
        raise TypeError("device is not an option of from_pretrained; pass device_map")
    if options.pop("use_safetensors", None) is False:
        raise ValueError("use_safetensors cannot be False: pickled weights are never read")
    files = _model_files.open_model(location, options)
    text, outer = read_model_configs(files)
    config, overrides = _make_config(text, outer, options)
    kind, folder = _find_class(config), str(_model_files.fetch_folder(files))
    logits_in_training = defer_router_logits(kind, config.get_text_config(), overrides)
    if not _has_family(text, outer):
        _check_seam(kind, config, outer)
    tensors = _model_files.open_tensors(files, mapped=not options.get("disable_mmap"))
    config.dtype = config.dtype or _model_files.find_dtype(tensors.values())
    if options.get("generation_config") is None:
        options["generation_config"] = _model_files.read_generation_config(files, outer)
    path = os.path.expanduser(location)
    origin = Origin()

    def prepare(model: Any) -> None:
        """Leaves in `tensors` what transformers is to load."""
        stored = StoredModel(files, config.get_text_config().to_dict(), overrides, ranks)
        convert = partial(
            _loading.to_be_quantized, quantize=quantize, group_size=group_size, path=folder
        )
        origin.record_architecture(model)
        expanded = place_pending(model, stored, convert)
        for name in stored.tensors.claimed:
            tensors.pop(name, None)
        tensors.update(expanded)
        origin.record_places(model, tensors)

    wants_report = options.pop("output_loading_info", False)
    model, report = kind.from_pretrained(
        None,
        config=config,
        state_dict=tensors,
        quantization_config=Settings(METHOD, folder, overrides, quantize, group_size, prepare),
        output_loading_info=True,
        **{key: value for key, value in options.items() if key not in overrides},
    )
    tensors.clear()  # unmaps the files
    _check_loaded(model, path, report)
    _load_pending(model, group, batch_invariant)
    guard(model)
    provide_router_logits(model.get_decoder())
    make_saveable(model, origin)
    model._logits_in_training = logits_in_training
    if group is not None:
        layers = [each for each in model.modules() if isinstance(each, ModelBlock | PackedExperts)]
        _model_ranks.spread(model, layers)
    model.name_or_path = model.config.name_or_path = path
    if find_config(files, "adapter_config.json"):  # transformers applies one that lies beside
        hub = _model_files.hub_options(options)
        model.load_adapter(path, options.get("adapter_name"), adapter_kwargs=hub)
    return (model, report) if wants_report else model
