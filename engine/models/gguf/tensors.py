"""The correspondence between a model's or an adapter's weights and a GGUF file's tensors."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from engine.formats.weights import TensorInfo, Weights
from engine.graph.dtypes import HostArray
from engine.models.config import (
    AttentionConfig,
    DeltaNetConfig,
    LayerConfig,
    MLPConfig,
    ModelConfig,
    MoEConfig,
)
from engine.models.gguf.architectures import ARCHITECTURES, Shapes, architecture_name
from engine.models.loading import meta_model
from engine.nn.adapters import weight_names
from engine.nn.lora import A_SUFFIX, B_SUFFIX, EMBEDDING_A, EMBEDDING_B

SHARED_GATE = "ffn_gate_inp_shexp"  # whose one row GGUF has as a vector
# By a module's path in Llama's names, within its layer or else within the decoder.
MODULES = {
    **{"embed_tokens": "token_embd", "embed_positions": "position_embd"},
    **{"norm": "output_norm", "lm_head": "output"},
    **{"input_layernorm": "attn_norm", "attention_output_norm": "post_attention_norm"},
    **{"post_attention_layernorm": "ffn_norm", "mlp_output_norm": "post_ffw_norm"},
    **{f"self_attn.{x}_proj": f"attn_{x}" for x in ("q", "k", "v", "qkv")},
    **{f"self_attn.{x}_norm": f"attn_{x}_norm" for x in "qk"},
    "self_attn.o_proj": "attn_output",
    **{f"mlp.{x}_proj": f"ffn_{x}" for x in ("gate", "up", "down")},
    "mlp.gate_up_proj": "ffn_up",
    **{f"conv.{x}": f"shortconv.{x}" for x in ("conv", "in_proj", "out_proj")},
    **{"linear_attn.in_proj_qkv": "attn_qkv", "linear_attn.in_proj_z": "attn_gate"},
    **{"linear_attn.in_proj_a": "ssm_alpha", "linear_attn.in_proj_b": "ssm_beta"},
    **{"linear_attn.conv1d": "ssm_conv1d", "linear_attn.norm": "ssm_norm"},
    "linear_attn.out_proj": "ssm_out",
    "embed_tokens_per_layer": "per_layer_token_embd",
    "per_layer_model_projection": "per_layer_model_proj",
    "per_layer_projection_norm": "per_layer_proj_norm",
    **{"per_layer_input_gate": "inp_gate", "per_layer_projection": "proj"},
    "post_per_layer_input_norm": "post_norm",
    **dict.fromkeys(("mlp.gate", "router.proj"), "ffn_gate_inp"),
    **{
        f"{at}experts.{x}_proj": f"ffn_{x}_exps" for x in ("gate_up", "down") for at in ("mlp.", "")
    },
    **{f"mlp.shared_expert.{x}_proj": f"ffn_{x}_shexp" for x in ("gate", "up", "down")},
    "mlp.shared_expert_gate": SHARED_GATE,
    **{f"post_feedforward_layernorm_{x}": f"post_ffw_norm_{x}" for x in (1, 2)},
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
}
# The weights that are not a module's `weight` or `bias`.
PARAMETERS = {
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "layer_scalar": "layer_output_scale.weight",
    "self_attn.sinks": "attn_sinks.weight",
    "mlp.expert_bias": "exp_probs_b.bias",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
}
SUFFIXES = {
    **dict.fromkeys((A_SUFFIX, EMBEDDING_A), ".weight.lora_a"),
    **dict.fromkeys((B_SUFFIX, EMBEDDING_B), ".weight.lora_b"),
    **{".weight": ".weight", ".bias": ".bias", "": ""},
}
NEARBY_ROWS = 256  # are read together, with those between them
PATH = re.compile(r"(?:model\.)?(?:layers\.(\d+)\.)?(.*)")


class Conversion(NamedTuple):
    """How one GGUF tensor is made from a weight. A convolution's also loses its middle axis."""

    name: str  # in GGUF
    rows: HostArray | None = None  # the weight's, in GGUF's order; by default all, as they are
    columns: HostArray | None = None
    transposed: bool = False
    to_gguf: Callable[[HostArray], HostArray] | None = None  # of the values, in float32
    from_gguf: Callable[[HostArray], HostArray] | None = None

    def shape(self, stored: tuple[int, ...]) -> tuple[int, ...]:
        if self.is_vector:
            return stored[1:]
        height, *row = stored[::-1] if self.transposed else stored
        row = row[-1:] if self.columns is None else [len(self.columns)]
        return (height if self.rows is None else len(self.rows), *row)

    @property
    def is_vector(self) -> bool:
        return self.name.endswith(f"{SHARED_GATE}.weight")


class GgufLayout:
    """The GGUF names, orientation and order of each of a model's weights."""

    def __init__(self, config: ModelConfig):
        self.config, self.architecture = config, ARCHITECTURES[architecture_name(config)]
        names = MODULES | PARAMETERS | dict(self.architecture.modules)
        self.modules: dict[str, list[Conversion]] = {}  # by path, and without the names' suffixes
        for weights in zip(
            *map(weight_names, map(meta_model, (replace(config, names={}), config))), strict=True
        ):
            path, own = (x.removesuffix(".weight").removesuffix(".bias") for x in weights)
            number, module = PATH.findall(path)[0]
            layer = config.layers[int(number)] if number else None
            parts = self._parts(names[module], layer) if layer else [Conversion(names[module])]
            block = f"blk.{number}." if number else ""
            self.modules[own] = [x._replace(name=block + x.name) for x in parts]
        self.transposed = {x for x, param in meta_model(config).slots().items() if param.transposed}

    def _parts(self, name: str, layer: LayerConfig) -> list[Conversion]:
        mixer, mlp = layer
        if isinstance(mlp, MoEConfig) and name == "ffn_gate_up_exps" and not mlp.parallel_mlp:
            rows = np.arange(mlp.num_experts * 2 * mlp.intermediate_size)
            by_part = rows.reshape(-1, 2, 1 if mlp.clamped_swiglu else mlp.intermediate_size)
            gate, up = by_part[:, 0].ravel(), by_part[:, 1].ravel()
            return [Conversion("ffn_gate_exps", gate), Conversion("ffn_up_exps", up)]
        is_fused = isinstance(mlp, MLPConfig) and mlp.fused
        if name == "ffn_up" and is_fused and self.architecture.family != "phi3":
            gate, up = np.arange(2 * mlp.intermediate_size).reshape(2, -1)
            return [Conversion("ffn_gate", gate), Conversion("ffn_up", up)]
        if isinstance(mixer, DeltaNetConfig):
            return [_with_tiled_heads(name, mixer)]
        is_permuted = self.architecture.permutes_qk and name in ("attn_q", "attn_k")
        if isinstance(mixer, AttentionConfig) and is_permuted:
            heads = mixer.num_heads if name == "attn_q" else mixer.num_kv_heads
            halves = np.arange(heads * mixer.head_dim).reshape(heads, 2, -1)
            return [Conversion(name, halves.swapaxes(1, 2).ravel())]
        return [Conversion(name)]

    def conversions(self, weight: str) -> list[Conversion]:
        """Return the GGUF tensors that one of the model's or an adapter's weights becomes."""
        suffix = next(filter(weight.endswith, SUFFIXES))
        is_transposed, parts = weight in self.transposed or suffix == EMBEDDING_A, []
        for module in self.modules[weight.removesuffix(suffix)]:
            part = module._replace(name=module.name + SUFFIXES[suffix], transposed=is_transposed)
            is_norm = part.name.endswith("norm.weight") and "ssm_norm" not in part.name
            if is_norm and self.config.norm == "rms plus one":
                part = part._replace(to_gguf=lambda x: x + 1, from_gguf=lambda x: x - 1)
            rows = None if suffix == A_SUFFIX else part.rows
            columns = None if suffix == B_SUFFIX else part.columns
            if self.config.moe and rows is not None and part.name.endswith("_exps.bias"):
                per_expert = len(rows) // self.config.moe.num_experts  # which has a row of it
                columns, rows = rows[:per_expert], None
            parts.append(part._replace(rows=rows, columns=columns))
        return parts

    def shapes(self, stored: Shapes) -> dict[str, tuple[int, ...]]:
        """Return the shapes of the GGUF tensors that weights of these shapes become, by name."""
        return {x.name: x.shape(stored[name]) for name in stored for x in self.conversions(name)}

    def to_gguf(self, weights: Weights, names: Iterable[str]) -> Weights:
        sources = {x.name: (name, x) for name in names for x in self.conversions(name)}
        return _ToGguf(weights, sources)

    def from_gguf(self, file: Weights, shapes: Shapes) -> Weights:
        return _FromGguf(file, shapes, {name: self.conversions(name) for name in shapes})


def _with_tiled_heads(name: str, config: DeltaNetConfig) -> Conversion:
    """Return a conversion to llama.cpp's order: each key head's first value head, then the next."""
    values = np.arange(config.num_value_heads * config.value_head_dim)
    values = values.reshape(config.num_key_heads, -1, config.value_head_dim).swapaxes(0, 1).ravel()
    heads = values[:: config.value_head_dim] // config.value_head_dim
    keys = 2 * config.num_key_heads * config.key_head_dim
    match name:
        case "attn_qkv" | "ssm_conv1d":
            return Conversion(name, np.append(np.arange(keys), keys + values))
        case "attn_gate":
            return Conversion(name, values)
        case "ssm_out":
            return Conversion(name, columns=values)
        case "ssm_a":
            return Conversion(name, heads, None, False, lambda x: -np.exp(x), lambda x: np.log(-x))
    return Conversion(name, heads if name.startswith(("ssm_alpha", "ssm_beta", "ssm_dt")) else None)


def _take(weights: Weights, name: str, rows: HostArray) -> HostArray:
    runs = np.split(rows, np.flatnonzero(abs(np.diff(rows)) > NEARBY_ROWS) + 1)
    return np.concatenate([weights.rows(name, x.min(), x.max() + 1)[x - x.min()] for x in runs])


class _ToGguf(Weights):
    """A lazy view of weights as GGUF's tensors."""

    def __init__(self, weights: Weights, sources: Mapping[str, tuple[str, Conversion]]):
        self.weights, self.sources = weights, sources
        stored = ((weights.infos[source], x) for source, x in sources.values())
        self.infos = {x.name: TensorInfo(x.shape(shape), dtype) for (shape, dtype), x in stored}

    def rows(self, name: str, start: int, stop: int) -> HostArray:
        source, conversion = self.sources[name]
        if conversion.transposed or conversion.is_vector:
            values = np.ascontiguousarray(self.weights.read(source).T[start:stop])
        elif conversion.rows is not None:
            values = _take(self.weights, source, conversion.rows[start:stop])
        else:
            values = self.weights.rows(source, start, stop)
        values = values if conversion.columns is None else values.take(conversion.columns, 1)
        values = values.reshape(-1, *self.infos[name].shape[1:])
        return conversion.to_gguf(values.astype(np.float32)) if conversion.to_gguf else values


class _FromGguf(Weights):
    """A lazy view of a GGUF file's tensors as weights."""

    def __init__(self, file: Weights, shapes: Shapes, parts: Mapping[str, Sequence[Conversion]]):
        self.file, self.parts = file, parts
        self.infos = {x: TensorInfo(shapes[x], file.infos[parts[x][0].name].dtype) for x in parts}

    def rows(self, name: str, start: int, stop: int) -> HostArray:
        first, *_ = parts = self.parts[name]
        if first.is_vector:
            values = self.file.read(first.name)
        elif first.transposed:
            values = np.ascontiguousarray(self.file.read(first.name).T[start:stop])
        elif first.rows is not None:
            own = {x.name: x.rows for x in parts if x.rows is not None}
            places = {k: np.flatnonzero((start <= x) & (x < stop)) for k, x in own.items()}
            values = np.concatenate([_take(self.file, k, x) for k, x in places.items() if len(x)])
            values = values[np.argsort(np.concatenate([own[k][x] for k, x in places.items()]))]
        elif first.columns is not None:
            values = np.hstack([self.file.rows(x.name, start, stop) for x in parts])
            order = np.concatenate([x.columns for x in parts if x.columns is not None])
            values = values.take(np.argsort(order), 1)
        else:
            values = self.file.rows(first.name, start, stop)
        values = values.reshape(-1, *self.infos[name].shape[1:])
        return first.from_gguf(values.astype(np.float32)) if first.from_gguf else values
