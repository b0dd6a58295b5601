"""Feed-forward networks: the sublayers that take each token by itself."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from engine.graph.dtypes import DType
from engine.graph.tensor import Tensor
from engine.models.config import MLPConfig, ModelConfig
from engine.models.inputs import ModelInputs
from engine.models.parts import linear_flops, make_linear
from engine.nn.dropout import Dropout
from engine.nn.layer import Layer
from engine.ops.activations import Geglu, Swiglu, gelu


def _exact_gelu(x: Tensor, up: Tensor | None = None) -> Sequence[Tensor]:
    return [gelu(x) if up is None else gelu(x) * up]


ACTIVATIONS: dict[str, Callable[..., Sequence[Tensor]]] = {
    "silu": Swiglu(),
    "gelu": Geglu(),
    "gelu_exact": _exact_gelu,
}


class FeedForward(Layer, ABC):
    """The second sublayer of a layer. It has no state, and no token sees another."""

    micro_tokens = 0  # that it runs faster with, if that is more than the device needs

    @abstractmethod
    def __call__(self, x: Tensor, residual: Tensor, inputs: ModelInputs) -> Tensor:
        """Return the output for `x`, which is the residual stream after any norm."""

    @property
    def flops_per_token(self) -> int:
        return linear_flops(self)


class MLP(FeedForward):
    """Two linear layers around an activation. If it is gated, `up_proj` computes the gate too."""

    def __init__(self, model: ModelConfig, config: MLPConfig, dtype: DType):
        dim, inner, bias = model.hidden_size, config.intermediate_size, config.bias
        parts = dict.fromkeys(["gate_proj", "up_proj"] if config.gated else ["up_proj"], inner)
        fused = "gate_up_proj" if config.fused else ""
        self.up_proj = make_linear(model, dtype, dim, bias, fused, **parts)
        self.down_proj = make_linear(model, dtype, inner, bias, down_proj=dim)
        self.act_fn = ACTIVATIONS[config.activation]
        self.act_dropout = Dropout(model.dropout.activation)
        self.dropout = Dropout(model.dropout.mlp_output)

    def __call__(self, x: Tensor, residual: Tensor, inputs: ModelInputs) -> Tensor:
        keys = inputs.dropout_keys
        (hidden,) = self.act_fn(*self.up_proj(x, keys))
        (output,) = self.down_proj(self.act_dropout(hidden, keys), keys)
        return self.dropout(output, keys)
