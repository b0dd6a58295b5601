"""The importance matrix (imatrix): how large each linear layer's inputs are on calibration data."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from engine.backends.protocol import Backend
from engine.data.batching.layout import TOKEN_SPECS
from engine.data.batching.packing import Packer
from engine.data.examples import Example, sizes_of
from engine.errors import RunError
from engine.graph import dtypes, tape
from engine.graph.dtypes import HostArray
from engine.graph.graph import trace
from engine.graph.shapes import Spec, fixed
from engine.graph.tensor import Tensor
from engine.models.inputs import ModelInputs
from engine.models.language_model import LanguageModel
from engine.nn.grouped_linear import GroupedLinear
from engine.nn.layer import Layer
from engine.nn.linear import Delta, FusedLinear, linears
from engine.ops.grouped_matmul import GroupedWeightGrad
from engine.ops.routing import Routing
from engine.ops.views import zeros
from engine.runtime.program import Program

MAX_TOKENS = 1 << 16  # beyond which the statistics hardly change
FLOOR = 0.01  # of the median: other text may use a column that this text never did


def sample(examples: Sequence[Example]) -> Sequence[Example]:
    """Select examples evenly from the whole data set, to a total of about MAX_TOKENS."""
    count = -(-len(examples) * MAX_TOKENS // int(sizes_of(examples)["length"].sum()))
    if count >= len(examples):
        return examples
    return [examples[i * len(examples) // count] for i in range(count)]


def importance_matrix(
    model: LanguageModel,
    examples: Sequence[Example],
    backend: Backend,
    advance: Callable[[int], None],
) -> dict[str, HostArray]:
    """Return the mean square of each weight's input columns, scaled to a mean of 1.

    That is one row for a layer, or one for each of its experts.

    `model` is left with hooks on its layers, and cannot be used afterward.
    """
    packer = Packer.for_inference(examples, backend)
    in_layers = {module for _, module in model.model.modules()}
    layers = [(path, x) for path, x in linears(model) if x in in_layers]  # and no pooler

    def squares(mask: Tensor, *tokens: Tensor) -> list[Tensor]:
        sums: dict[Layer, Tensor] = {}

        def observe(layer: Layer, x: Tensor, dropout_keys: Tensor | None) -> dict[str, Delta]:
            x32 = x.to(dtypes.float32)
            sums[layer] = mask @ (x32 * x32)
            return {}

        def observe_experts(layer: GroupedLinear, x: Tensor, routing: Routing, _: object) -> Tensor:
            x32, counted = x.to(dtypes.float32), routing.dispatch(mask.mT)
            (sums[layer],) = GroupedWeightGrad()(counted, x32 * x32, routing.offsets)
            return zeros((x.shape[0], layer.out_features), x.dtype)

        for _, layer in layers:
            if isinstance(layer, GroupedLinear):
                layer.adapter = partial(observe_experts, layer)
            elif isinstance(layer, FusedLinear):
                layer.adapters += (partial(observe, layer),)
        model.model(ModelInputs.of(tokens, packer.limits.max_seqlen))
        return [sums[layer] for _, layer in layers]

    with tape.no_grad():
        graph = trace(squares, [Spec((1, "tokens"), dtypes.float32), *TOKEN_SPECS])
    program = Program.standalone(graph, backend, packer.limits.sizes)
    totals = [np.zeros(fixed(x.shape)) for x in graph.outputs]
    for pack in packer.read(examples):
        mask = np.arange(len(pack.tokens[0])) < pack.computed
        for total, part in zip(totals, program(mask[None], *pack.tokens), strict=True):
            total += part
        advance(len(pack.examples))
    if not all(np.isfinite(total).all() for total in totals):
        raise RunError("the activations are not finite: the weights are damaged, or overflow fp16")
    return {
        f"{path}{part}.weight": _relative(total)
        for (path, layer), total in zip(layers, totals, strict=True)
        for part in layer.parts
    }


def _relative(squares: HostArray) -> HostArray:
    floored = squares + FLOOR * np.median(squares, 1, keepdims=True) + np.finfo(np.float64).tiny
    return np.asarray(floored / floored.mean(1, keepdims=True), np.float32)
