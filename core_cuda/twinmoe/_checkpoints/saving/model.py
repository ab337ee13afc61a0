"""The packed layers of a whole model, as their part of a compressed-tensors checkpoint."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from itertools import starmap
from typing import Any, Generic, NamedTuple

import numpy as np

from twinmoe._checkpoints.saving import gpt_oss
from twinmoe._checkpoints.saving.schemes import Scheme, describe_quantization
from twinmoe._checkpoints.saving.weights import ALL_EXPERTS, Exporter, one_of, split_formats
from twinmoe._checkpoints.sources import E8M0, check_finite
from twinmoe._declare import Call
from twinmoe._host import Host
from twinmoe._weights import Array, Experts, Router, Weight, tree_fields
from twinmoe._weights.formats import FP8_BLOCK_ROWS
from twinmoe._weights.trees import by_name

Modules = Mapping[str, str]  # by projection, as in `Exporter.tensors`

READERS = "transformers", "vllm"
_INSTEAD = "save the model's state_dict() instead"
_EXPERTS_TRAITS = (
    "num_experts",
    "hidden_size",
    "intermediate_size",
    "hidden_act",
    "clamp",
    "weight_inputs",
)


def list_traits(tree: Any) -> dict[str, object]:
    """What a model's config decides of a `Block` or a `Weight`, whatever its format."""
    if isinstance(tree, Weight):
        shape = tree.out_features, tree.in_features
        return {"shape": shape, "having a bias": tree._packed.bias is not None}
    traits: dict[str, object] = {"having a shared_gate": tree.shared_gate is not None}
    if tree.router:
        traits |= {f"router.{name}": getattr(tree.router, name) for name in tree_fields(Router)[1]}
        traits |= {f"router.{n}'s shape": tuple(a.shape) for n, a in by_name(tree.router).items()}
    for role, experts in ("experts", tree.experts), ("shared", tree.shared):
        if experts is not None:
            traits |= {f"{role}.{name}": getattr(experts, name) for name in _EXPERTS_TRAITS}
            traits[f"{role} having biases"] = any(n.endswith("bias") for n in by_name(experts))
    return traits


def check_traits(name: str, tree: Any, configured: Mapping[str, object]) -> None:
    own = list_traits(tree)
    for trait in {**own, **configured}:
        if own.get(trait) != configured.get(trait):
            raise ValueError(
                f"{name} cannot be saved: its {trait} is {own.get(trait)}, but the model's config "
                f"gives {configured.get(trait)}; pass config keys to from_pretrained to change them"
            )


class _Part(NamedTuple, Generic[Array]):
    exporter: Exporter[Array]
    schemes: dict[str, Scheme]
    modules: Modules
    pairs: dict[str, Host]  # of each NVFP4 projection, the global multipliers and divisors [E, 2]


def _read_global_scales(exporter: Exporter[Any]) -> dict[str, Host]:
    pairs: dict[str, list[Host]] = {
        name: [] for name, each in exporter.projections.items() if each.format == "nvfp4"
    }
    for chunk in exporter.chunks() if pairs else ():
        for name, found in pairs.items():
            found.append(exporter.download(chunk[name].global_scales)[:, 0])
    return {name: np.concatenate(found) for name, found in pairs.items()}


def _choose_exact_schemes(exporter: Exporter[Any], pairs: dict[str, Host]) -> dict[str, Scheme]:
    if not all(np.isin(pair[:, 0], (0, 1)).all() for pair in pairs.values()):
        raise ValueError(
            "it is ModelOpt's nvfp4, whose global scale multiplies, and compressed-tensors' "
            f"divisor would round it; {_INSTEAD}"
        )
    schemes = exporter.choose_schemes()
    for scheme in schemes.values():
        if scheme.ordered:
            raise ValueError(
                f"it is {scheme.format} with act-order, which compressed-tensors has dropped; "
                + _INSTEAD
            )
    # vLLM would quantize matrices again that it fuses, if each had a single scale.
    return {
        name: replace(scheme, format="fp8", rows=1) if scheme.rows is None else scheme
        for name, scheme in schemes.items()
    }


def _declare_inputs(scheme: Scheme) -> Scheme:
    """vLLM takes routed experts in FP8 only if their inputs are too."""
    usual = (scheme.rows, scheme.group_size) in ((1, None), (FP8_BLOCK_ROWS, FP8_BLOCK_ROWS))
    return replace(scheme, inputs=True) if usual and scheme.format.startswith("fp8") else scheme


def _check_loadable(name: str, array: Host) -> tuple[str, Host]:
    exponents = name.endswith("scale") and array.dtype == np.uint8
    check_finite(f"the model's {name}", array, E8M0 if exponents else array.dtype.name)
    return name, array


class PackedLayers(Generic[Array]):
    """Each is checked as it is added, so that nothing need be written to find a refusal."""

    def __init__(
        self, call: Call[Array], download: Callable[[Array], Host], model_type: str
    ) -> None:
        self._call, self._download, self._model_type = call, download, model_type
        self._parts: list[_Part[Array]] = []
        self._layers: dict[tuple[Scheme, str], list[str]] = {}  # by a pattern within them
        self._named: dict[Scheme, list[str]] = {}
        self._stacked = self._joined = False

    def _add(
        self, weights: Experts[Array] | Weight[Array], modules: Modules, label: str
    ) -> Iterator[_Part[Array]]:
        for exporter in split_formats(self._call, self._download, weights):
            pairs = _read_global_scales(exporter)
            try:
                schemes = _choose_exact_schemes(exporter, pairs)
            except ValueError as error:
                raise ValueError(f"{label} cannot be saved: {error}") from None
            self._parts.append(_Part(exporter, schemes, modules, pairs))
            yield self._parts[-1]

    def add_routed(
        self, experts: Experts[Array], module: str, spelled: Modules, stacked: bool
    ) -> None:
        """`spelled` names an expert's projections. `stacked` is how transformers wants them."""
        if stacked and experts.format == "unquantized":
            raise ValueError(
                f"{module} cannot be saved: it is plain, and transformers would not find it in "
                "compressed-tensors' layout; load the model with quantize="
            )
        self._stacked |= stacked and not self._model_type.startswith("llama4")  # which it unstacks
        modules = {name: f"{module}.{{}}.{own}" for name, own in spelled.items()}
        layer = re.findall(r"\.(\d+)\.", module)[-1]
        for exporter, schemes, *_ in self._add(experts, modules, module):
            schemes.update({name: _declare_inputs(scheme) for name, scheme in schemes.items()})
            for key in exporter.patterns(schemes, spelled).items():
                self._layers.setdefault(key, []).append(layer)

    def add_dense(
        self, weights: Experts[Array] | Weight[Array], modules: Modules, aliases: Modules
    ) -> None:
        """A dense layer or a shared expert.

        transformers knows its `modules` by their `aliases`, and joins those that have none.
        """
        (part,) = self._add(weights, modules, [*modules.values()][-1])
        for name, scheme in part.schemes.items():
            names = dict.fromkeys([modules[name], aliases.get(name, modules[name])])
            self._named.setdefault(scheme, []).extend(names)
            self._joined |= name not in aliases and scheme.format != "unquantized"

    def _is_native_gpt_oss(self) -> bool:
        forms = {(scheme.format, within) for scheme, within in self._layers}
        return (
            self._model_type == "gpt_oss" and forms == {("mxfp4", ALL_EXPERTS)} and not self._named
        )

    def check_readers(self, readers: Collection[str]) -> None:
        """Refuses what any of them would get wrong without raising."""
        if self._is_native_gpt_oss():
            return
        routed = {scheme for scheme, _ in self._layers}
        raised = (part.pairs for part in self._parts if "gate" in part.pairs)
        packs = any(not each.format.startswith(("fp8", "unquantized")) for each in self._named)
        known = {
            f"transformers 5.17 finds no quantized experts in a {self._model_type} model, and "
            "makes up random ones": self._stacked,
            "transformers 5.17 finds no plain experts beside integer or FP4 layers, and makes up "
            "random ones": packs and all(scheme.format == "unquantized" for scheme in routed),
            f"transformers 5.17 finds no quantized shared expert in a {self._model_type} model, "
            "and makes up a random one": self._joined,
            "vLLM 0.33 finds gpt-oss's experts only if they alone are quantized, to mxfp4": (
                self._model_type == "gpt_oss"
            ),
            "transformers 5.17 ignores the global scales of nvfp4 experts": (
                any(scheme.format == "nvfp4" for scheme in routed)
            ),
            "transformers 5.17 decodes all routed experts in one format": len(routed) > 1,
            "vLLM 0.33's own kernels take the gate's nvfp4 global scale for up's, which differs": (
                any(not np.array_equal(pairs["gate"], pairs["up"]) for pairs in raised)
            ),
        }
        found = {text: text.split()[0].lower() for text, applies in known.items() if applies}
        if reasons := [text for text, reader in found.items() if reader in readers]:
            safe = [reader for reader in readers if reader not in found.values()]
            raise ValueError(
                f"the saved model would be misread: {'; '.join(reasons)}. twinmoe reads it "
                f"correctly, and readers={safe} saves it"
            )

    def describe(self, ignored: Collection[str]) -> dict[str, Any]:
        """The config's entry. transformers decodes all routed experts by its first group."""
        if self._is_native_gpt_oss():
            return {"quantization_config": gpt_oss.SETTINGS}
        targets: dict[Scheme, list[str]] = {}
        for (scheme, within), layers in self._layers.items():
            pattern = rf"re:.*\.{one_of(layers)}\.(?:\w+\.)?{within}$"
            targets.setdefault(scheme, []).append(pattern)
        for scheme, names in self._named.items():
            targets.setdefault(scheme, []).extend(names)
        return describe_quantization(targets, ignored)

    def tensors(self) -> Iterator[tuple[str, Host]]:
        native = self._is_native_gpt_oss()
        for exporter, schemes, modules, _ in self._parts:
            tensors = starmap(_check_loadable, exporter.tensors(schemes, modules))
            yield from gpt_oss.stack(tensors, exporter.count) if native else tensors
