"""Low-rank adaptation (Hu et al., 2021): each weight W acts as W + up @ down, and only `up` and `down` learn."""

from torch import Tensor, nn

from zoo.checkpoint.adapter import DOWN, UP


class LowRank(nn.Module):
    """Freezes a model and hooks all its linear layers but the output. The model's own modules stay as they are."""

    def __init__(self, model: nn.Module, rank: int) -> None:
        super().__init__()
        linears = {name: m for name, m in model.named_modules() if isinstance(m, nn.Linear) and name != "output"}
        model.requires_grad_(False)
        self.names, self.pairs = list(linears), nn.ModuleList(Pair(linear, rank) for linear in linears.values())

    def tensors(self) -> dict[str, Tensor]:
        """As a checkpoint names them."""
        return {
            f"{name}.weight{suffix}": pair.get_parameter(f"{suffix[1:]}.weight")
            for name, pair in zip(self.names, self.pairs, strict=True)
            for suffix in (UP, DOWN)
        }


class Pair(nn.Module):
    def __init__(self, linear: nn.Linear, rank: int) -> None:
        super().__init__()
        self.down = nn.Linear(linear.in_features, rank, bias=False)
        self.up = nn.Linear(rank, linear.out_features, bias=False)
        nn.init.zeros_(self.up.weight)  # so the model starts as it was
        linear.register_forward_hook(self.add)

    def add(self, linear: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        return output + self.up(self.down(inputs[0]))
