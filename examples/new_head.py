"""Put a head of your own on an encoder, and fit it to tell the two sample clips apart.

python examples/new_head.py [MODEL]
"""

import sys

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

import zoo


class AttentivePooling(nn.Module):
    """Classifies a weighted mean of the frames, and learns the weights."""

    def __init__(self, dim: int, classes: int) -> None:
        super().__init__()
        self.score, self.output = nn.Linear(dim, 1), nn.Linear(dim, classes)

    def forward(self, x: Tensor, lengths: Tensor) -> Tensor:
        real = zoo.layers.length_mask(lengths, x.shape[1])[:, :, None]  # [B, T, 1]
        weights = self.score(x).masked_fill(~real, -torch.inf).softmax(1)
        return self.output((weights * x).sum(1))  # [B, T, D] -> [B, classes]


def main(name: str = "wav2vec2-base-960h") -> None:
    names = ["command", "weather"]
    clips = [zoo.audio.read(f"samples/{clip}.wav") for clip in names]
    encoder = zoo.load(name).encoder
    with torch.no_grad():  # the encoder is frozen, so it need run only once
        features = encoder(pad_sequence(clips, batch_first=True), torch.tensor([len(clip) for clip in clips]))

    head = AttentivePooling(encoder.dim, len(names))
    optimizer = torch.optim.AdamW(head.parameters(), lr=0.03)
    for _ in range(100):
        optimizer.zero_grad()
        F.cross_entropy(head(*features), torch.arange(len(names))).backward()
        optimizer.step()
    print(*(names[best] for best in head(*features).argmax(1)))


if __name__ == "__main__":
    main(*sys.argv[1:])
