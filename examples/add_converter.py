"""Convert a format that speech-zoo does not know: the state dict of a decoder built on `nn.TransformerDecoder`.

python examples/add_converter.py FOLDER

A converter builds our model with no weights, names each of its tensors in a table, and insists that all of them fit.
"""

import sys
from pathlib import Path

import torch
from torch import Tensor, nn

import zoo
from zoo.checkpoint.files import assign_renamed, look_up, read_tensors
from zoo.models.transformer import TransformerConfig, TransformerDecoder

CONFIG = TransformerConfig(depth=2, dim=64, heads=4, inner_dim=128, learned_positions=True, embedding_norm=False)
PARTS = ("query", "key", "value")
# Our module or tensor: theirs. # stands for a layer's index.
NAMES = {
    "embedding": "tokens",
    "positions": "places",
    **{f"layers.#.attention.{part}": f"stack.layers.#.self_attn.{part}" for part in PARTS},
    "layers.#.attention.output": "stack.layers.#.self_attn.out_proj",
    "layers.#.attention_norm": "stack.layers.#.norm1",
    **{f"layers.#.cross_attention.{part}": f"stack.layers.#.multihead_attn.{part}" for part in PARTS},
    "layers.#.cross_attention.output": "stack.layers.#.multihead_attn.out_proj",
    "layers.#.cross_attention_norm": "stack.layers.#.norm2",
    "layers.#.feed_forward.up": "stack.layers.#.linear1",
    "layers.#.feed_forward.down": "stack.layers.#.linear2",
    "layers.#.feed_forward_norm": "stack.layers.#.norm3",
}


def convert(path: Path) -> TransformerDecoder:
    tensors = read_tensors(path)  # runs no code, whatever the file holds
    for name in [name for name in tensors if "in_proj_" in name]:  # they keep queries, keys and values in one
        for part, tensor in zip(PARTS, tensors.pop(name).chunk(3), strict=True):
            tensors[name.replace("in_proj_", f"{part}.")] = tensor

    with torch.device("meta"):
        model = TransformerDecoder(CONFIG)
    assign_renamed(model, tensors, lambda ours: look_up(ours, NAMES), path)
    return model.eval()


class Original(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(CONFIG.vocabulary_size, CONFIG.dim)
        self.places = nn.Parameter(torch.empty(CONFIG.max_tokens, CONFIG.dim))
        layer = nn.TransformerDecoderLayer(CONFIG.dim, CONFIG.heads, CONFIG.inner_dim, batch_first=True)
        self.stack = nn.TransformerDecoder(layer, CONFIG.depth)
        for weight in self.parameters():  # so that no two are alike, and a wrong name shows
            nn.init.normal_(weight, std=0.2)

    def forward(self, ids: Tensor, memory: Tensor) -> Tensor:
        causal = nn.Transformer.generate_square_subsequent_mask(ids.shape[1])
        return self.stack(self.tokens(ids) + self.places[: ids.shape[1]], memory, causal)


def main(folder: str) -> None:
    original, path = Original().eval(), Path(folder, "original.pt")
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(original.state_dict(), path)

    ids, memory = torch.randint(CONFIG.vocabulary_size, (2, 9)), torch.randn(2, 20, CONFIG.dim)
    theirs = zoo.testing.record(original, ids, memory)
    expected = {f"layers.{number}": theirs[f"stack.layers.{number}"] for number in range(CONFIG.depth)}
    zoo.testing.assert_same(zoo.testing.record(convert(path), ids, memory, torch.ones(2, 20).bool()), expected)
    print(f"All {len(expected)} layers agree with the original's.")


if __name__ == "__main__":
    main(*sys.argv[1:])
