"""Look at a speech encoder's hidden states and attention weights.

python examples/tap_layers.py [MODEL]
"""

import sys

import torch

import zoo


@torch.no_grad()
def main(name: str = "wav2vec2-base-960h") -> None:
    encoder, waveform = zoo.load(name).encoder, zoo.audio.read("samples/command.wav")[None]
    with zoo.layers.attention_weights(encoder) as weights:  # by name, each [batch, heads, frames, frames]
        states, _ = encoder.hidden_states(waveform)  # by number, each [batch, frames, width]

    times = torch.arange(states[0].shape[1]) * encoder.hop / encoder.sample_rate
    distances = (times[:, None] - times).abs()
    for number in range(1, len(states)):
        change = 1 - torch.cosine_similarity(states[number], states[number - 1], dim=-1).mean()
        reach = (weights[f"layers.{number - 1}.attention"] * distances).sum(-1).mean()
        print(f"layer {number}: changes its input by {change:.2f}, and looks {reach:.2f} s away")


if __name__ == "__main__":
    main(*sys.argv[1:])
