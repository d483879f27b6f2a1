"""Train a small character-level transformer with narrow matmuls.

python examples/train_fp8.py --recipe mxfp8 --steps 300
"""

import argparse
import inspect
import statistics

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import narrowcast as nc

CONTEXT, HEADS = 32, 4


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1, self.qkv, self.out = nn.RMSNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.norm2, self.up, self.down = nn.RMSNorm(width), nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


class Transformer(nn.Module):
    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.embed, self.positions = nn.Embedding(256, width), nn.Parameter(torch.randn(CONTEXT, width))
        self.blocks = nn.Sequential(*(Block(width) for _ in range(layers)))
        self.norm, self.lm_head = nn.RMSNorm(width), nn.Linear(width, 256)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.lm_head(self.norm(self.blocks(self.embed(tokens) + self.positions)))


def train(recipe: str, steps: int, device: str, width: int = 64, layers: int = 2, batch: int = 8) -> list[float]:
    """The loss at each step. The text is the source of Python's argparse."""
    torch.manual_seed(0)
    windows = torch.tensor(list(inspect.getsource(argparse).encode())).unfold(0, CONTEXT + 1, 1)
    model = Transformer(width, layers).to(device)
    if recipe != "bf16":
        nc.convert_for_training(model, recipe)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    losses = []
    for starts in torch.randint(len(windows), (steps, batch)):  # before nvfp4's rounding draws numbers too
        tokens = windows[starts].to(device)
        with torch.autocast(torch.device(device).type, torch.bfloat16):
            loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipe", default="fp8_hybrid", help="as for convert_for_training, or bf16")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    losses = train(**vars(parser.parse_args()))
    last = losses[-max(1, len(losses) // 10) :]
    print(f"loss: {losses[0]:.4f} at first, {statistics.mean(last):.4f} over the last {len(last)} steps")
