"""The linear layers of all the experts of a mixture, which run as one grouped matmul."""

from collections.abc import Callable
from typing import TypeAlias

from engine.graph.dtypes import DType
from engine.graph.shapes import static
from engine.graph.tensor import Tensor
from engine.nn.layer import Layer
from engine.nn.linear import Linear
from engine.ops.grouped_matmul import GroupedMatmul
from engine.ops.routing import Routing
from engine.ops.views import zeros

# Maps a GroupedLinear's input, routing and dropout keys to what is added to its output.
GroupedAdapter: TypeAlias = Callable[[Tensor, Routing, Tensor | None], Tensor]


class GroupedLinear(Linear):
    """A linear layer for each expert. Their weights are stacked, as the rows of one matrix."""

    def __init__(
        self,
        dtype: DType,
        name: str,
        num_experts: int,
        in_features: int,
        out_features: int,
        bias: bool,
    ):
        super().__init__(dtype, in_features, {name: num_experts * out_features})
        self.name, self.num_experts, self.out_features = name, num_experts, out_features
        self.biases = {name: Tensor((num_experts, out_features), dtype)} if bias else {}
        self.adapter: GroupedAdapter | None = None

    def __call__(
        self, x: Tensor, routing: Routing, dropout_keys: Tensor | None, bias_scale: Tensor
    ) -> Tensor:
        """Apply to rows that are sorted by expert. `bias_scale` has a factor for each row."""
        total = zeros((x.shape[0], self.out_features), x.dtype)
        if self.adapter:  # which comes first for the reason that `FusedLinear` gives
            total = self.adapter(x, routing, dropout_keys)
        (stored,) = self.formats
        op = stored.grouped_matmul(self.out_features, self.in_features)
        (total,) = op(total, x, routing.offsets, *stored.tensors(self.parts))
        for bias in self.biases.values():
            total = add_grouped_matmul(total, bias_scale, routing, bias)
        return total


def add_grouped_matmul(acc: Tensor, x: Tensor, routing: Routing, stacked: Tensor) -> Tensor:
    """Return acc + x @ M, where M is each row's expert's part of the rows of `stacked`."""
    op = GroupedMatmul(static(x.shape[1]), static(stacked.shape[1]), backward=True)
    return op(acc, x, routing.offsets, stacked)[0]


def grouped_linears(model: Layer) -> dict[str, GroupedLinear]:
    """Return the experts' layers by their paths, such as model.layers.0.mlp.experts.down_proj."""
    return {path + x.name: x for path, x in model.modules() if isinstance(x, GroupedLinear)}
