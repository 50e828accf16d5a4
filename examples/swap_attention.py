"""Let one layer attend only to nearby frames, find where the model changes, and save it.

python examples/swap_attention.py FOLDER [MODEL]
"""

import sys

import torch
from torch import Tensor

import zoo
from zoo.layers import Attention


class LocalAttention(Attention):
    reach = 10  # frames to either side

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        frames = torch.arange(x.shape[1], device=x.device)
        near = (frames[:, None] - frames).abs() <= self.reach  # [T, T]
        return super().forward(x, near & mask[:, None, None])  # [B, 1, T, T]


def main(folder: str, name: str = "wav2vec2-base-960h") -> None:
    model, waveform = zoo.load(name), zoo.audio.read("samples/command.wav")[None]
    reference = zoo.testing.record(model, waveform)

    layer, config = model.encoder.layers[1], model.encoder.config
    local = LocalAttention(config.dim, config.heads, config.attention_dropout).eval()
    local.load_state_dict(layer.attention.state_dict())
    layer.attention = local

    print(zoo.testing.first_difference(zoo.testing.record(model, waveform), reference))
    print(zoo.ASR(model)("samples/command.wav").text)
    zoo.save(model, folder)
    zoo.load(folder, into=model)  # a checkpoint holds no code, so the model with your class receives it


if __name__ == "__main__":
    main(*sys.argv[1:])
