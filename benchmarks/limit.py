"""The least time in which this machine could do a call's matrix products.

Each takes as long as its arithmetic or as reading its weight, whichever is longer. All other work counts as free.
"""

import timeit

import torch
from torch.overrides import TorchFunctionMode

from zoo.runtime import int8, onednn

SIZE = 2048


def fastest(call):
    return min(timeit.repeat(call, number=1, repeat=10))


class Limit(TorchFunctionMode):
    """`with Limit() as limit: ...` and then `limit.seconds`."""

    def __init__(self):
        x, far = torch.randn(SIZE, SIZE), torch.ones(2**15, 2**12)  # the second outgrows any cache
        weight, far_weight = onednn.pack(x), onednn.pack(far)
        rounded = int8.Int8Weight.rounded(x, torch.ones(SIZE))
        self.per_product = {  # by the bytes of one weight
            4: fastest(lambda: onednn.linear(x, weight)) / SIZE**3,
            1: fastest(lambda: rounded(x, None)) / SIZE**3,
        }
        self.per_byte, self.seconds = fastest(lambda: onednn.linear(far[:1], far_weight)) / far.nbytes, 0.0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        y, name = function(*args, **kwargs or {}), function.__name__.partition(".")[0]
        if name in ("linear", "_linear_pointwise", "qlinear_pointwise"):
            inputs, size = args[0].shape[-1], args[0].element_size()
            reading = inputs * y.shape[-1] * size * self.per_byte
            self.seconds += max(y.numel() * inputs * self.per_product[size], reading)
        elif name == "matmul":
            self.seconds += y.numel() * args[0].shape[-1] * self.per_product[4]
        elif name == "conv2d":
            self.seconds += y.numel() * args[1][0].numel() * self.per_product[4]
        elif name == "scaled_dot_product_attention":
            self.seconds += 2 * y.numel() * args[1].shape[2] * self.per_product[4]
        return y
