"""Attention capsules on 1-D signals: tells four noisy waveforms apart.

python examples/signal_classifier.py [--steps N]
"""

import argparse
import math

import torch

from torchcaps import nn, ops

LENGTH = 128
WAVEFORMS = {
    "sine": lambda phase: torch.sin(2 * math.pi * phase),
    "square": lambda phase: 0.7 * torch.sign(phase - 0.5),
    "rising saw": lambda phase: 2.4 * (phase - 0.5),
    "falling saw": lambda phase: 2.4 * (0.5 - phase),
}


def draw(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Signals [count, 1, LENGTH] of random frequency, phase and strength, and their classes."""
    labels = torch.randint(len(WAVEFORMS), (count,))
    cycles, start, strength = torch.rand(3, count, 1)
    phase = ((3 + 5 * cycles) * torch.linspace(0, 1, LENGTH) + start) % 1
    clean = torch.stack([wave(phase) for wave in WAVEFORMS.values()])[labels, torch.arange(count)]
    return ((0.5 + strength) * clean + 0.2 * torch.randn_like(clean)).unsqueeze(1), labels


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=500)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    test_signals, test_labels = draw(1000)
    model = torch.nn.Sequential(
        torch.nn.Conv1d(1, 16, 9, stride=2, padding=4),  # [B, 16, 64]
        torch.nn.ReLU(),
        nn.PrimaryCapsules(16, 4, 8, kernel_size=5, padding="same", activation="relu", dims=1),
        nn.CapsuleActivation(4, 8),  # [B, 32, 4, 8]
        nn.ConvAttentionCapsules(4, 8, 4, 8, stride=2, dims=1),  # [B, 16, 4, 8]
        nn.FullAttentionCapsules(4, 8, len(WAVEFORMS), 16, map_size=(16,)),  # [B, 4, 16]
    )

    def scores(signals: torch.Tensor) -> torch.Tensor:
        return model(signals).norm(dim=-1) / math.sqrt(16)  # After a tanh, a length is below √D.

    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for step in range(1, arguments.steps + 1):
        signals, labels = draw(32)
        loss = ops.margin_loss(scores(signals), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 50 == 0:
            print(f"step {step}: loss {loss.item():.3f}")

    model.eval()
    with torch.no_grad():
        right = scores(test_signals).argmax(1) == test_labels
    print(f"test accuracy: {right.float().mean():.3f}")


if __name__ == "__main__":
    main()
