"""Loads a whole transformers model. Importing this imports transformers."""

# Much of transformers has no annotations.
# mypy: allow-untyped-calls

import os
from pathlib import Path
from typing import Any

import transformers
from packaging.version import Version

if Version(transformers.__version__).release < (5, 17):
    raise ImportError(f"transformers {transformers.__version__} is older than 5.17")

from transformers.utils.hub import cached_file

from torch import nn
from twinmoe import _loading
from twinmoe._checkpoints.config import read_model_configs
from twinmoe._checkpoints.dialects import ACTIVATION_TENSORS, SIDE_FILES
from twinmoe._checkpoints.families import find_family
from twinmoe._checkpoints.files import Folder, Location, open_files
from twinmoe.torch._quantizer import METHOD, Pending, Settings

_HUB_OPTIONS = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
)
# Each would have transformers load or run something other than what twinmoe reads.
_REFUSED = (
    "config",
    "device_mesh",
    "distributed_config",
    "experts_implementation",
    "gguf_file",
    "ignore_mismatched_sizes",
    "key_mapping",
    "output_router_logits",
    "quantization_config",
    "state_dict",
    "text_config",
    "tp_plan",
    "tp_size",
    "trust_remote_code",
    "variant",
)


def _fetch_configs(path: Location, hub: dict[str, Any]) -> Folder:
    """The folder in which transformers will find the weights, with every config file in it."""
    files = open_files(path)
    if isinstance(files, Folder):
        return Folder(Path(files.name, hub.get("subfolder") or ""))
    for file in SIDE_FILES:
        cached_file(path, file, **hub, _raise_exceptions_for_missing_entries=False)
    return Folder(Path(str(cached_file(path, "config.json", **hub))).parent)


def _make_config(folder: Folder, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """transformers' config, without its quantization, and those of `options` that override it."""
    text, outer = read_model_configs(folder)
    find_family(text)
    outer.refuse("transformers_weights", "weights in a file of another name")
    values = {key: value for key, value in outer.values.items() if key != "quantization_config"}
    kind = outer.word("model_type")
    values["model_type"] = kind = "deepseek_v3" if kind == "kimi_k2" else kind  # its architecture
    if kind not in transformers.CONFIG_MAPPING:
        raise ValueError(f"{outer.label('model_type')} {kind!r} is unknown to transformers")
    config: Any = transformers.CONFIG_MAPPING[kind].from_dict(values)
    language = config.get_text_config()
    vars(language).pop("quantization_config", None)
    if getattr(language, "output_router_logits", False):
        language.output_router_logits = False  # left on by training
    overrides = {
        key: value
        for key, value in options.items()
        if hasattr(language, key) and key not in ("dtype", "torch_dtype")
    }
    language.update(overrides)
    return config, overrides


def _check_loaded(model: nn.Module, path: str, report: dict[str, Any]) -> None:
    """transformers only warns of these, and runs on with random or unscaled weights."""
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"{path}: tensor {missing[0]} is missing, or quantized where it cannot be")
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for name in sorted(report["unexpected_keys"]):
        module, _, tensor = name.rpartition(".")
        if f"{module}.weight" in parameters and tensor not in ACTIVATION_TENSORS:
            raise ValueError(f"{path}: tensor {name} cannot be applied to its layer's plain weight")


def _load_pending(model: nn.Module) -> None:
    for name, pending in list(model.named_modules()):
        if isinstance(pending, Pending):
            module = pending.load().eval()
            if hook := getattr(pending, "_hf_hook", None):  # it moves inputs between devices
                from accelerate.hooks import add_hook_to_module

                add_hook_to_module(module, hook)
            model.set_submodule(name, module)


def _refuse_router_logits(_: nn.Module, args: object, kwargs: dict[str, Any]) -> None:
    if kwargs.get("output_router_logits"):
        raise ValueError("output_router_logits is not supported: twinmoe's router keeps no logits")


def from_pretrained(
    location: Location, quantize: str | None, group_size: int | None, options: dict[str, Any]
) -> Any:
    group_size = _loading.choose_group_size(quantize, group_size)
    for name in _REFUSED:
        if options.pop(name, None) not in (None, False):
            raise ValueError(f"{name} is not supported by twinmoe's from_pretrained")
    if "device" in options:
        raise TypeError("device is not an option of from_pretrained; pass device_map")
    if options.pop("use_safetensors", None) is False:
        raise ValueError("use_safetensors cannot be False: pickled weights are never read")
    hub = {name: options[name] for name in _HUB_OPTIONS if name in options}
    folder = _fetch_configs(location, hub)
    config, overrides = _make_config(folder, options)
    path = os.path.expanduser(location)
    wants_report = options.pop("output_loading_info", False)
    text_only = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    auto: Any = (
        transformers.AutoModelForCausalLM if text_only else transformers.AutoModelForImageTextToText
    )
    model, report = auto.from_pretrained(
        path,
        config=config,
        quantization_config=Settings(METHOD, folder.name, overrides, quantize, group_size),
        output_loading_info=True,
        trust_remote_code=False,
        use_safetensors=True,
        **{key: value for key, value in options.items() if key not in overrides},
    )
    _check_loaded(model, path, report)
    _load_pending(model)
    model.get_decoder().register_forward_pre_hook(_refuse_router_logits, with_kwargs=True)
    return (model, report) if wants_report else model
