"""The depthwise causal convolution of recurrent token mixers."""

from engine.graph.dtypes import DType
from engine.graph.tensor import Tensor
from engine.nn.layer import Layer
from engine.ops.causal_conv import causal_conv


class CausalConv1d(Layer):
    """A convolution of each channel with its own last few values, and zeros before a sequence."""

    def __init__(self, dtype: DType, channels: int, kernel_size: int, bias: bool = False):
        self.weight = Tensor((channels, 1, kernel_size), dtype)
        self.bias = Tensor((channels,), dtype) if bias else None
        self.state_size = (kernel_size - 1) * channels

    def __call__(self, x: Tensor, chunks: Tensor, cache: Tensor | None) -> Tensor:
        """Return the convolution, and update the states in `cache`, if there is one."""
        output, states = causal_conv(x, self.weight.flatten(1).mT, chunks, cache)
        if cache is not None:
            cache.assign(states)
        return output if self.bias is None else output + self.bias
