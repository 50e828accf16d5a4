"""Which of a model's weights go to 8 bits, and how each is balanced against its input.

A few input channels are far larger than the rest. Moving half of that size into the weight saves most of the rounding
error (Xiao et al., 2023). They are the same channels for any input, so a made-up one finds them, and no data is needed.
"""

from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..models.heads import Seq2Seq
from ..models.mu2slam import Mu2SLAM
from ..models.t5 import T5
from ..models.whisper import Whisper
from .int8 import TWINS, Int8Weight

LARGE_OUTPUT = 8192  # classes. A smaller output layer costs little, and its rounding would go straight to the answer.
PROBE_SAMPLES, PROBE_TOKENS = 32_000, 32


@torch.no_grad()
def rounded(model: nn.Module) -> dict[str, Int8Weight]:
    """By the name of its layer. The model is left as it is."""
    layers: dict[str, Any] = {name: layer for name, layer in model.named_modules() if _is_chosen(name, layer)}
    sizes, readers, found = _input_sizes(model, layers), defaultdict(list), dict[str, Int8Weight]()
    for name in layers:  # such as an attention's three projections, which can then be joined
        readers[sizes[name].numpy().tobytes() if name in sizes else name].append(name)
    for names in readers.values():
        matrices = [layers[name].weight.movedim(1, -1).flatten(1) for name in names]  # [outputs, inputs]
        balance = torch.ones(matrices[0].shape[1])
        if (inputs := sizes.get(names[0])) is not None and inputs.isfinite().all() and inputs.any():
            weights = _channel_sizes(torch.cat(matrices))
            # A channel that is quiet for the probe may not be so for speech.
            balance = ((weights + 0.1 * weights.mean() + 1e-12) / (inputs + 0.3 * inputs.mean())).sqrt()
        found |= {name: Int8Weight.rounded(x, balance) for name, x in zip(names, matrices, strict=True)}
    return found


def _is_chosen(name: str, layer: Any) -> bool:
    """The layers' products, and the front end's but for the first. Projections and small heads stay in float32."""
    if type(layer) not in TWINS or not TWINS[type(layer)].suits(layer):
        return False
    if not isinstance(layer, nn.Linear):
        return not name.endswith(("convs.0", "blocks.0.conv"))
    return bool({"layers", "subsampling"} & set(name.split("."))) or layer.out_features >= LARGE_OUTPUT


def _channel_sizes(rows: Tensor) -> Tensor:
    """[N, C] -> [C], as a share of each row's largest."""
    return (rows / rows.abs().amax(1, keepdim=True).clamp(min=1e-30)).square().mean(0).sqrt()


def _input_sizes(model: nn.Module, layers: dict[str, Any]) -> dict[str, Tensor]:
    sizes = {}

    def record(name: str, layer: Any, inputs: tuple[Tensor]) -> None:
        windows = TWINS[type(layer)].windows(layer, inputs[0])
        sizes[name] = _channel_sizes(windows.reshape(-1, layer.weight[0].numel()))

    with ExitStack() as hooks:
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_pre_hook(partial(record, name)))
        _probe(model, torch.Generator().manual_seed(0))
    return sizes


def _probe(model: Any, generator: torch.Generator) -> None:
    def tokens(rows: int) -> Tensor:
        """Low ids tend to be the common ones, so they are the likelier."""
        most = model.output.out_features
        count = min(PROBE_TOKENS, getattr(model.config, "max_tokens", PROBE_TOKENS))
        ids = (most ** torch.rand(rows, count, generator=generator)).long().clamp(max=most - 1)
        return ids.index_fill_(1, torch.tensor([0]), getattr(model.config, "start_id", 1))

    if isinstance(model, T5):
        model(tokens(4).roll(-1, 1), tokens(4))
        return
    waveform = _voices(generator)[:, : getattr(getattr(model, "encoder", model), "max_samples", None)]
    if isinstance(model, Mu2SLAM):
        model(waveform, torch.zeros(1).long(), tokens(2), torch.zeros(1).long())
    elif isinstance(model, Whisper):
        model.output(model.decoder(tokens(2), *model.encode(waveform, silence=25)))
    else:
        model(waveform, *[tokens(2)] if isinstance(model, Seq2Seq) else [])


def _voices(generator: torch.Generator) -> Tensor:
    """[2, N]: a buzz of gliding pitch, through a filter whose shape and loudness drift as those of speech do."""
    seconds, window = torch.arange(PROBE_SAMPLES) / 16_000, torch.hann_window(512)
    pitch = 120 * 2 ** torch.sin(5 * seconds + torch.tensor([[0], [3]]))
    buzz = (pitch.cumsum(1) / 16_000) % 1 - 0.5 + 0.1 * torch.randn(pitch.shape, generator=generator)
    spectra = torch.stft(buzz, 512, 128, window=window, return_complex=True)  # [2, bins, F]
    knots = (torch.randn(2, 1, *shape, generator=generator) for shape in ((14, 20), (1, 16)))
    gains = sum(F.interpolate(1.5 * x, spectra.shape[1:], mode="bilinear")[:, 0] for x in knots)
    voices = torch.istft(spectra * torch.as_tensor(gains).exp(), 512, 128, window=window)
    return voices / voices.abs().amax(1, keepdim=True)
