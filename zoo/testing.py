"""Record what each layer of a model gives, and find the first layer at which a changed model differs.

reference = record(model, waveform)     # named tensors, which safetensors can store
assert_same(record(changed, waveform), reference)
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

WHOLE = "(model)"  # the name of the model's own output, which no attribute can have


@dataclass(frozen=True)
class Difference:
    layer: str
    gap: float
    """The largest absolute difference. It is infinite for another shape, a NaN, or a layer that did not run."""
    detail: str

    def __str__(self) -> str:
        return f"{self.layer} is the first layer to differ: {self.detail}"


@torch.no_grad()
def record(model: nn.Module, *inputs: Any, layers: Iterable[str] | None = None, **options: Any) -> dict[str, Tensor]:
    """Call a model, and give the outputs of these submodules, by default all, in the order in which they finish.

    Of several outputs the first has the module's name, the second `name[1]`. A second call of a module is `name#2`.
    """
    found, calls = dict[str, Tensor](), Counter[str]()

    def keep(name: str, module: nn.Module, given: Any, output: Any) -> None:
        calls[name] += 1
        name += f"#{calls[name]}" if calls[name] > 1 else ""
        parts = (
            output.values() if isinstance(output, Mapping) else output if isinstance(output, tuple | list) else [output]
        )
        for place, x in enumerate(parts):
            if isinstance(x, Tensor):  # copied, as the next layer may work in place
                found[f"{name}[{place}]" if place else name] = x.to("cpu", copy=True).contiguous()

    modules = {name or WHOLE: module for name, module in model.named_modules()}
    chosen = list(modules) if layers is None else list(dict.fromkeys(layers))
    if unknown := [name for name in chosen if name not in modules]:
        raise ValueError(f"this {type(model).__name__} has no layer {unknown[0]!r}")
    with ExitStack() as hooks:
        for name in chosen:
            hooks.enter_context(modules[name].register_forward_hook(partial(keep, name)))
        model(*inputs, **options)
    return found


def first_difference(
    found: Mapping[str, Tensor], expected: Mapping[str, Tensor], *, atol: float = 1e-4, rtol: float = 0.0
) -> Difference | None:
    """The first of `found` with a value further than `atol + rtol * |expected|` from its reference, or None.

    A replaced module may have other parts than the original. So new layers are passed over, and so are missing ones
    if the output of a module around them is compared.
    """
    if not expected:
        raise ValueError("the reference is empty")
    for name, x in found.items():
        if name in expected and (difference := _difference(name, x, expected[name], atol, rtol)):
            return difference
    shared = found.keys() & expected.keys()
    for name in expected:
        around = {WHOLE, *(name[:end] for end, letter in enumerate(name) if letter == ".")}
        if name not in found and not around & shared:
            return Difference(name, torch.inf, "it did not run")
    return None


def assert_same(
    found: Mapping[str, Tensor], expected: Mapping[str, Tensor], *, atol: float = 1e-4, rtol: float = 0.0
) -> None:
    """Raise an `AssertionError` that tells the first difference, if there is one."""
    if difference := first_difference(found, expected, atol=atol, rtol=rtol):
        raise AssertionError(str(difference))


def _difference(name: str, found: Tensor, expected: Tensor, atol: float, rtol: float) -> Difference | None:
    if found.shape != expected.shape:
        return Difference(name, torch.inf, f"its shape is {list(found.shape)}, not {list(expected.shape)}")
    found, expected = found.detach().cpu().double(), expected.detach().cpu().double()
    wrong = ~torch.isclose(found, expected, rtol, atol)
    if not wrong.any():
        return None
    gaps = torch.where(wrong, (found - expected).abs().nan_to_num(torch.inf, torch.inf), 0)
    place = tuple(map(int, torch.unravel_index(gaps.argmax(), gaps.shape))) if gaps.ndim else ()
    worst = f"{found[place]:.6g} for {expected[place]:.6g} at {list(place)}"
    detail = f"by up to {gaps[place]:.3g}, with {worst}; {int(wrong.sum()):,} of {wrong.numel():,} values differ"
    return Difference(name, float(gaps[place]), detail)
