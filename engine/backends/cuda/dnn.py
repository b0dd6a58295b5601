"""cuDNN's attention graphs over packed sequences."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from engine.backends.cuda.launches import AttentionShape
from engine.backends.cuda.wheels import import_cudnn
from engine.errors import RunError
from engine.graph import dtypes

cudnn = import_cudnn()


def create_handle(stream: int) -> Any:
    handle = cudnn.create_handle()
    cudnn.set_stream(handle=handle, stream=stream)
    return handle


class AttentionGraph:
    """A cuDNN graph of scaled dot-product attention, forward or backward, for one shape."""

    def __init__(self, shape: AttentionShape, handle: Any):
        types = cudnn.data_type
        self.shape, self.handle, self.strides = shape, handle, dict(shape.row_strides)
        self.dtype = types.HALF if shape.dtype == dtypes.float16 else types.BFLOAT16
        self.graph = cudnn.pygraph(
            io_data_type=self.dtype,
            intermediate_data_type=types.FLOAT,
            compute_data_type=types.FLOAT,
            handle=handle,
        )
        self.names: dict[Any, str] = {}
        self._starts = cache(self._declare_starts)
        common = {
            **{name: self._rows(name) for name in "qkv"},
            "attn_scale": shape.scale,
            "use_causal_mask_bottom_right": shape.is_causal,
            "sliding_window_length": shape.window,
            "use_padding_mask": True,
            "seq_len_q": self._vector("query lengths", shape.num_seqs, types.INT32),
            "seq_len_kv": self._vector("key lengths", shape.num_seqs, types.INT32),
        }
        if "do" in self.strides:
            gradients = self.graph.sdpa_backward(
                o=self._rows("o"),
                dO=self._rows("do"),
                stats=self._statistics(),
                max_total_seq_len_q=shape.max_rows,
                max_total_seq_len_kv=shape.max_rows,
                use_deterministic_algorithm=shape.deterministic,
                **common,
            )
            for name, gradient in zip(("dq", "dk", "dv"), gradients, strict=True):
                self._rows(name, gradient)
        else:
            output, statistics = self.graph.sdpa(generate_stats=True, **common)
            self._rows("o", output)
            self._statistics(statistics)

    def build(self) -> int:
        """Choose and compile the kernels, and return the bytes of workspace that they need."""
        try:
            self.graph.build([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
        except (cudnn.cudnnGraphNotSupportedError, RuntimeError) as error:
            raise RunError(f"cuDNN refuses the graph: {error}") from None
        return int(self.graph.get_workspace_size())

    def execute(self, addresses: Mapping[str, int], workspace: int) -> None:
        pointers = {tensor: addresses[name] for tensor, name in self.names.items()}
        self.graph.execute(pointers, workspace, handle=self.handle)

    def _tensor(
        self, name: str, dims: list[int], strides: list[int], dtype: Any, output: Any
    ) -> Any:
        """Declare an input tensor or, if `output` is given, set that output's layout."""
        if output is None:
            tensor = self.graph.tensor(dim=dims, stride=strides, data_type=dtype)
        else:
            tensor = output
            tensor.set_output(True).set_dim(dims).set_stride(strides).set_data_type(dtype)
        self.names[tensor] = name
        return tensor

    def _vector(self, name: str, length: int, dtype: Any) -> Any:
        return self._tensor(name, [length, 1, 1, 1], [1] * 4, dtype, None)

    def _rows(self, name: str, output: Any = None) -> Any:
        shape, row = self.shape, self.strides[name]
        heads = shape.num_kv_heads if name[-1] in "kv" else shape.num_heads
        dims = [shape.num_seqs, heads, shape.max_seqlen, shape.head_dim]
        strides = [shape.max_seqlen * row, shape.head_dim, row, 1]
        tensor = self._tensor(name, dims, strides, self.dtype, output)
        tensor.set_ragged_offset(self._starts("o" if name == "do" else name))
        return tensor

    def _declare_starts(self, name: str) -> Any:
        return self._vector(f"{name} starts", self.shape.num_seqs + 1, cudnn.data_type.INT64)

    def _statistics(self, output: Any = None) -> Any:
        heads, length = self.shape.num_heads, self.shape.max_seqlen
        dims, strides = [self.shape.num_seqs, heads, length, 1], [heads * length, length, 1, 1]
        return self._tensor("statistics", dims, strides, cudnn.data_type.FLOAT, output)
