"""Small random checkpoints that tests edit and then save, with the weights they stand for."""

import json
import struct

import ml_dtypes
import numpy as np

import oracle

BF16 = np.dtype(ml_dtypes.bfloat16)
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
PREFIX = "model.layers.1.mlp"
INDEX = "model.safetensors.index.json"
_CODES = {"bfloat16": "BF16", "float16": "F16", "float32": "F32", "int32": "I32", "int64": "I64"}


def write_raw(path, header, data):
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)


def read_raw(path):
    data = path.read_bytes()
    end = 8 + struct.unpack_from("<Q", data)[0]
    return json.loads(data[8:end]), data[end:]


def write_tensors(path, tensors):
    header, at = {"__metadata__": {"format": "pt"}}, 0
    for name, array in tensors.items():
        offsets = [at, at := at + array.nbytes]
        code = _CODES[array.dtype.name]
        header[name] = {"dtype": code, "shape": array.shape, "data_offsets": offsets}
    write_raw(path, header, b"".join(array.tobytes() for array in tensors.values()))


def read_tensors(path):
    header, data = read_raw(path)
    header.pop("__metadata__", None)
    dtypes = {code: name for name, code in _CODES.items()}
    return {
        name: np.frombuffer(data[slice(*entry["data_offsets"])], dtypes[entry["dtype"]]).reshape(
            entry["shape"]
        )
        for name, entry in header.items()
    }


class Checkpoint:
    """Layer 0 is dense and layer 1 has experts.

    `experts` and `shared` hold gate, up and down in float32; `router` holds oracle.route's options.
    """

    def __init__(
        self,
        model_type="deepseek_v3",
        *,
        count=8,
        hidden=128,
        intermediate=64,
        group_size=32,
        scale_dtype="bfloat16",
        prefix=PREFIX,
        projections=PROJECTIONS,
        shared=1,
        shared_int4=False,
        int4=True,
    ):
        self._random = np.random.default_rng(7)
        self._group_size, self._scale_dtype = group_size, scale_dtype
        self._hidden, self._projections = hidden, projections
        weight = self._plain(count, hidden)
        self.tensors = {
            f"{prefix.replace('.1.', '.0.')}.gate_proj.weight": self._plain(16, hidden),
            f"{prefix}.gate.weight": weight,
        }
        modules = [f"{prefix}.experts.{expert}" for expert in range(count)]
        self.experts, self.shared = self._add_experts(modules, intermediate, int4), None
        self.router = {"weight": weight, "top_k": 3}
        self.weights = {
            "type": "int",
            "num_bits": 4,
            "symmetric": True,
            "strategy": "group" if group_size else "channel",
            "group_size": group_size,
            "actorder": None,
        }
        self.group = {"targets": ["Linear"], "weights": self.weights, "input_activations": None}
        self.quantization = {
            "quant_method": "compressed-tensors",
            "format": "pack-quantized",
            "config_groups": {"group_0": self.group},
            "sparsity_config": {},
            "transform_config": {},
        }
        self.config = {
            "model_type": model_type,
            "hidden_act": "silu",
            "hidden_size": hidden,
            "num_experts_per_tok": 3,
            "quantization_config": self.quantization if int4 else None,
        }
        if model_type == "mixtral":
            self.config |= {"num_local_experts": count, "intermediate_size": intermediate}
            return
        self.config |= {"moe_intermediate_size": intermediate, "intermediate_size": 16}
        if model_type == "qwen3_moe":
            self.config |= {"num_experts": count, "norm_topk_prob": False}
            self.router |= {"renormalize": False}
            return
        bias = self._random.normal(0, 0.2, count).astype(np.float32)
        self.tensors[f"{prefix}.gate.e_score_correction_bias"] = bias
        self.config |= {"n_routed_experts": count, "n_shared_experts": shared or None}
        self.config |= {"n_group": 4, "topk_group": 2}
        self.config |= {"norm_topk_prob": True, "routed_scaling_factor": 2.5}
        self.router |= {"scoring": "sigmoid", "selection_bias": bias}
        self.router |= {"num_groups": 4, "top_groups": 2, "scaling_factor": 2.5}
        if shared:
            module = f"{prefix}.shared_experts"
            self.shared = self._add_experts([module], shared * intermediate, shared_int4)

    def _plain(self, rows, columns):
        return self._random.normal(0, columns**-0.5, (rows, columns)).astype(BF16)

    def _add_matrix(self, module, rows, columns, int4):
        if not int4:
            self.tensors[f"{module}.weight"] = weight = self._plain(rows, columns)
            return weight.astype(np.float32)
        group = np.arange(columns) // (self._group_size or columns)
        fields = self._random.integers(0, 16, (rows, columns))
        scales = self._random.normal(0, 0.02, (rows, group[-1] + 1)).astype(self._scale_dtype)
        words = (fields.reshape(rows, -1, 8) << np.arange(0, 32, 4)).sum(axis=2)
        self.tensors[f"{module}.weight_packed"] = words.astype(np.uint32).view(np.int32)
        self.tensors[f"{module}.weight_scale"] = scales
        self.tensors[f"{module}.weight_shape"] = np.array([rows, columns], np.int64)
        return (fields - 8).astype(np.float32) * scales.astype(np.float32)[:, group]

    def _add_experts(self, modules, width, int4):
        shapes = (width, self._hidden), (width, self._hidden), (self._hidden, width)
        return [
            np.stack([self._add_matrix(f"{module}.{name}", *shape, int4) for module in modules])
            for name, shape in zip(self._projections, shapes, strict=True)
        ]

    def output(self, x):
        y = oracle.moe(x, *self.experts, *oracle.route(x, **self.router))
        return y + oracle.expert(x, *(w[0] for w in self.shared)) if self.shared else y

    def save(self, folder, shard_of=None):
        """`shard_of(name)` gives the stem of a tensor's file; without it there is one file."""
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config, indent=2))
        files = {n: f"{shard_of(n) if shard_of else 'model'}.safetensors" for n in self.tensors}
        for file in set(files.values()):
            write_tensors(
                folder / file, {n: a for n, a in self.tensors.items() if files[n] == file}
            )
        if shard_of:
            (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": files}))
        return folder


def by_expert(name):
    """A `shard_of` with a file for each expert, one for the dense layer and one for the rest."""
    if ".experts." in name:
        return "expert" + name.split(".experts.")[1].split(".")[0]
    return "dense" if ".layers.0." in name else "rest"
