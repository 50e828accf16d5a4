"""Changing how some modules run for the length of one pass, so that the model itself stays as `zoo.save` knows it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint


@contextmanager
def wrapped(modules: Iterable[nn.Module], wrapper: Callable[..., Any]) -> Iterator[None]:
    """Each module runs as `wrapper(forward, *inputs)`."""
    earlier = {module: vars(module).get("forward") for module in modules}
    for module in earlier:
        vars(module)["forward"] = partial(wrapper, module.forward)
    try:
        yield
    finally:
        for module, forward in earlier.items():
            del vars(module)["forward"]
            vars(module).update({} if forward is None else {"forward": forward})


def as_inference(forward: Callable[..., Any], *inputs: Any) -> Any:
    """For a frozen module. On a CPU its packed float32 twins beat mixed precision."""
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        return forward(*inputs)


def unpadded(real: Tensor, forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """For a module that takes each position of [B, T, D] alone: just those that are `real`, and zeros for the rest."""
    found = forward(x[real])
    return found.new_zeros(*real.shape, found.shape[-1]).index_put_((real,), found)


def recomputed(forward: Any, *inputs: Any) -> Tensor:
    """Keep just a layer's input, and run it again for the gradients (Chen et al., 2016)."""
    return checkpoint(
        forward, *inputs, use_reentrant=False, context_fn=lambda: (nullcontext(), _still(forward.__self__))
    )


@contextmanager
def _still(layer: nn.Module) -> Iterator[None]:
    """A batch must count only once in the running statistics."""
    kept = [(module, dict(module._buffers)) for module in layer.modules() if isinstance(module, nn.BatchNorm1d)]
    for module, buffers in kept:
        module._buffers.update({name: buffer.clone() for name, buffer in buffers.items() if buffer is not None})
    try:
        yield
    finally:
        for module, buffers in kept:
            module._buffers.update(buffers)
