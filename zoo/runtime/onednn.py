"""Float32 matrix products on oneDNN, the library behind torch's CPU convolutions.

`F.linear` goes to MKL, which lays the weight out anew at every call and reaches half the speed of a recent
AMD core. The operators here are the ones that `torch.compile` emits; they have no gradients.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

ACTIVATIONS: dict[type, tuple[str, str]] = {nn.GELU: ("gelu", "none"), nn.ReLU: ("relu", ""), nn.SiLU: ("swish", "")}

# Without AVX-512, oneDNN is no faster than the MKL in torch's fused attention, and its GELU is slower than torch's.
WIDE = torch.backends.cpu.get_cpu_capability() == "AVX512"

BFLOAT16 = WIDE and torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def available() -> bool:
    return torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")


def pack(weight: Tensor) -> Tensor:
    """[outputs, inputs], in the blocked layout that the kernels read. `to_dense` undoes it."""
    return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), None)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, with a plain or a packed weight."""
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


def linear_then(activation: type, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if activation is nn.GELU and not WIDE:
        return torch.ops.aten.gelu_(linear(x, weight, bias))
    name, variant = ACTIVATIONS[activation]
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, name, [], variant)


def linear_gelu(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.gelu(F.linear(...))` on any CPU, in one pass where oneDNN serves."""
    if available() and x.dtype == torch.float32:
        return linear_then(nn.GELU, x, weight, bias)
    return F.gelu(F.linear(x, weight, bias))
