"""Low-rank adaptation (Hu et al., 2021): each weight W acts as W + up @ down, and only `up` and `down` learn."""

import os
from pathlib import Path

import torch
from torch import Tensor, nn

from zoo.checkpoint import format
from zoo.checkpoint.adapter import DOWN, UP, Adapter

from .settings import Settings


class LowRank(nn.Module):
    """Freezes a model and hooks the linear layers of the named parts. The model's own modules stay as they are."""

    def __init__(self, model: nn.Module, parts: tuple[str, ...], rank: int) -> None:
        super().__init__()
        linears = {name: m for name, m in model.named_modules() if isinstance(m, nn.Linear) and name.startswith(parts)}
        model.requires_grad_(False)
        self.names, self.pairs = list(linears), nn.ModuleList(Pair(linear, rank) for linear in linears.values())

    def save(self, model: nn.Module, folder: Path, settings: Settings) -> None:
        """Pairs that were multiplied in 16 bits lose nothing by being stored in 16."""
        path, kind = os.path.expanduser(settings.init), torch.float32 if settings.precision == "float32" else torch.half
        tensors = {
            f"{name}.weight{suffix}": pair.get_parameter(f"{suffix[1:]}.weight").to(kind)
            for name, pair in zip(self.names, self.pairs, strict=True)
            for suffix in (UP, DOWN)
        }
        format.write(model, folder, Adapter(os.path.abspath(path) if os.path.exists(path) else settings.init, tensors))


class Pair(nn.Module):
    def __init__(self, linear: nn.Linear, rank: int) -> None:
        super().__init__()
        self.down = nn.Linear(linear.in_features, rank, bias=False)
        self.up = nn.Linear(rank, linear.out_features, bias=False)
        nn.init.zeros_(self.up.weight)  # so the model starts as it was
        linear.register_forward_hook(self.add)

    def add(self, linear: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        return output + self.up(self.down(inputs[0]))
