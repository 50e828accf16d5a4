"""One update: passes, their sum over processes, clipping, AdamW and the schedule."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import nullcontext

import torch
from torch import Tensor, nn

from .data.batches import Batch
from .processes import Processes
from .recipes import Recipe
from .settings import Settings
from .sharding import like, sharded, whole

BETAS = (0.9, 0.98)
MOMENTS = ("step", "exp_avg", "exp_avg_sq")


def rate_share(step: int, steps: int, settings: Settings) -> float:
    """Of the peak learning rate, at a step counted from 1. Noam's falls with its square root (Vaswani et al., 2017)."""
    warmup = max(settings.warmup * steps if settings.warmup < 1 else min(settings.warmup, steps / 4), 1)
    if step <= warmup:
        return step / warmup
    left = 1 - (step - warmup) / (steps + 1 - warmup)
    shares = {"linear": left, "cosine": (1 - math.cos(math.pi * left)) / 2, "noam": math.sqrt(warmup / step)}
    return max(shares[settings.schedule], settings.floor)


class Optimizer:
    def __init__(self, recipe: Recipe, processes: Processes) -> None:
        self.settings, self.processes = recipe.settings, processes
        shards = processes.count > 1 and getattr(self.settings, "shard", False)
        self.module = sharded(recipe, processes) if shards else processes.synchronised(recipe, recipe.skips_weights)
        self.weights = {name: weight for name, weight in recipe.named_parameters() if weight.requires_grad}
        self.statistics = [x for m in recipe.modules() if isinstance(m, nn.BatchNorm1d) for x in m.buffers()]
        groups = defaultdict(list)
        for weight, rate in recipe.learning_rates().items():
            groups[rate, self.settings.weight_decay * (weight.ndim > 1)].append(weight)
        listed = [{"params": own, "peak": rate, "weight_decay": decay} for (rate, decay), own in groups.items()]
        self.adam = torch.optim.AdamW(listed, betas=BETAS, fused=True)
        # The loss is a sum rather than a mean, so it needs far less scaling than is usual.
        self.scaler = torch.GradScaler(processes.device.type, 128, enabled=self.settings.precision == "float16")

    def step(self, batches: Sequence[Batch], share: float) -> tuple[dict[str, float], float]:
        """The recipe's sums over all processes, and the gradient's norm. If that is not finite, nothing has changed."""
        device, precision = self.processes.device, getattr(torch, self.settings.precision)
        statistics, sums = [x.clone() for x in self.statistics], Counter[str]()
        for batch in batches:
            with nullcontext() if batch is batches[-1] else getattr(self.module, "no_sync", nullcontext)():
                with torch.autocast(device.type, precision, enabled=precision != torch.float32):
                    found = self.module(batch.to(device))
                self.scaler.scale(found["loss"]).backward()
            sums.update({name: value.detach().float().to(device) for name, value in found.items()})
        totals = self.processes.total(torch.stack(list(sums.values())))  # type: ignore[arg-type]
        figures = dict(zip(sums, totals.tolist(), strict=True))

        # Dividing only now gives every token the same weight, whichever pass or process it fell to.
        self.scaler.unscale_(self.adam)
        gradients = [weight.grad for weight in self.weights.values() if weight.grad is not None]
        scale = self.processes.count / max(figures["count"], 1)
        norm = scale * float(whole(nn.utils.get_total_norm(gradients))) if math.isfinite(figures["loss"]) else math.nan
        if math.isfinite(norm):
            torch._foreach_mul_(gradients, scale * min((self.settings.clip or math.inf) / max(norm, 1e-12), 1))
            for group in self.adam.param_groups:
                group["lr"] = share * group["peak"]
            self.adam.step()
        elif statistics:
            torch._foreach_copy_(self.statistics, statistics)
        self.scaler.update()
        self.adam.zero_grad()
        return figures, norm

    def can_scale_down(self) -> bool:
        """If so, a gradient that overflows is no fault. It is how the scaler finds its scale."""
        return self.scaler.is_enabled() and self.scaler.get_scale() > 2**-10

    def moments(self) -> dict[str, Tensor]:
        """A weight that layer drop has always skipped has none yet."""
        known = {name: self.adam.state[weight] for name, weight in self.weights.items() if weight in self.adam.state}
        return {f"{kind}/{name}": state[kind] for name, state in known.items() for kind in MOMENTS}

    def restore(self, moments: Mapping[str, Tensor]) -> None:
        for name, weight in self.weights.items():
            if f"step/{name}" in moments:
                step, *others = (moments[f"{kind}/{name}"] for kind in MOMENTS)
                own = [step.to(weight.device, copy=True), *(like(weight, moment) for moment in others)]
                self.adam.state[weight] = dict(zip(MOMENTS, own, strict=True))
