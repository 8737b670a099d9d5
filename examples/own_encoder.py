"""Build a small speech recogniser from `wk.nn` and `wk.ops`, and train it: python examples/own_encoder.py

It needs no transformers and no data. Its language has four letters, each of which is a tone.
"""

import argparse
import math
import random

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

import w2v2_kernels as wk
from w2v2_kernels import ops

LABELS = ["", "a", "b", "c", "d"]
WIDTH, HEADS, DROPOUT = 64, 2, 0.05


class Layer(nn.Module):
    """A pre-norm transformer layer on packed frames, `[frames, WIDTH]`. The modules only hold its parameters."""

    def __init__(self) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(2))
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: Tensor, layout: wk.Layout, draws: ops.Draws) -> Tensor:
        rate = DROPOUT if self.training else 0
        qkv = ops.linear(ops.layer_norm(x, self.norms[0]), self.qkv.weight, self.qkv.bias)
        attended = ops.attention(*qkv.unflatten(1, (3, HEADS, -1)).unbind(1), layout, dropout=draws(rate))
        update = ops.linear(attended.flatten(1), self.out.weight, self.out.bias)
        x, normed = ops.add_layer_norm(x, self.norms[1], update, dropout=draws(rate))
        weights, biases = (self.up.weight, self.down.weight), (self.up.bias, self.down.bias)
        return x + ops.feed_forward(normed, weights, biases, dropout=draws(rate))


class Recogniser(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        config = wk.nn.Config(
            conv_dim=(WIDTH,) * 3,
            conv_kernel=(16, 8, 4),
            conv_stride=(8, 8, 4),
            feat_extract_norm="layer",
            hidden_size=WIDTH,
            num_conv_pos_embeddings=8,
            num_conv_pos_embedding_groups=4,
        )
        self.features, self.positions = wk.nn.FeatureEncoder(config), wk.nn.PositionalConv(config)
        self.layers = nn.ModuleList(Layer() for _ in range(2))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, len(LABELS))

    def forward(self, audio: Tensor, lengths: Tensor) -> tuple[Tensor, wk.Layout]:
        """From padded `[clips, samples]` to packed logits, and where each clip's are."""
        rows, frames = self.features(audio, lengths).transpose(1, 2), self.features.count_frames(lengths)
        layout, draws = wk.Layout.of_rows(rows, frames), ops.Draws(audio.device)
        x = layout.pack(rows + self.positions(rows, frames))
        for layer in self.layers:
            x = layer(x, layout, draws)
        return ops.linear(ops.layer_norm(x, self.norm), self.head.weight, self.head.bias), layout


def batch(device: torch.device, clips: int = 8) -> tuple[Tensor, Tensor, Tensor]:
    """Noisy audio, its lengths, and labels padded with -100."""
    labels = [torch.randint(1, len(LABELS), (random.randint(2, 5),)) for _ in range(clips)]
    time = torch.arange(1280) / 16_000
    tones = [(2 * math.pi * 900 * row[:, None] * time).sin() * (time < 0.05) for row in labels]
    audio = pad_sequence([clip.flatten() for clip in tones], batch_first=True)
    lengths = torch.tensor([clip.numel() for clip in tones])
    return (audio + 0.05 * torch.randn_like(audio)).to(device), lengths, pad_sequence(labels, True, -100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--compile", action="store_true", help="train under torch.compile, as one graph")
    arguments = parser.parse_args()
    random.seed(0)
    torch.manual_seed(0)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model = Recogniser().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3)

    def loss_of(audio: Tensor, lengths: Tensor, labels: Tensor) -> Tensor:
        logits, layout = model(audio, lengths)
        return wk.ctc_loss(logits, labels, layout)

    step_loss = torch.compile(loss_of, fullgraph=True, dynamic=True) if arguments.compile else loss_of
    for step in range(arguments.steps):
        loss = step_loss(*batch(device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 25 == 0:
            print(f"step {step}: loss {loss.item():.3f}")

    audio, lengths, labels = batch(device, 50)
    with torch.no_grad():
        heard = wk.CTCDecoder(LABELS).greedy(*model.eval()(audio, lengths))
    said = ["".join(LABELS[label] for label in row if label > 0) for row in labels]
    print(f"{sum(one.text == text for one, text in zip(heard, said, strict=True))} of {len(said)} new clips are right")


if __name__ == "__main__":
    main()
