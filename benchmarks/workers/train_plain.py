"""A GPT in plain PyTorch, compiled whole, with fused attention and fused AdamW."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.workers.turns import Turns


class Layer(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norms = nn.ModuleList(nn.LayerNorm(width, bias=False) for _ in range(2))
        self.qkv, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width, bias=False)
        self.up, self.down = nn.Linear(width, 4 * width, bias=False), nn.Linear(4 * width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norms[0](x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norms[1](x))))


class GPT(nn.Module):
    def __init__(self, width: int, layers: int, heads: int, length: int, vocab: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocab, width), nn.Embedding(length, width)
        self.body = nn.Sequential(*(Layer(width, heads) for _ in range(layers)), nn.LayerNorm(width, bias=False))
        for matrix in (p for p in self.parameters() if p.ndim > 1):
            nn.init.normal_(matrix, std=0.02)

    def forward(self, ids: Tensor, targets: Tensor) -> Tensor:
        logits = F.linear(self.body(self.tokens(ids) + self.positions.weight), self.tokens.weight)
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def main() -> None:
    turns = Turns()
    shape, gpu = turns.settings["shape"], turns.settings["gpu"]
    torch.set_float32_matmul_precision("high" if gpu else "highest")
    with torch.device("cuda" if gpu else "cpu"):
        model = GPT(*(shape[key] for key in ("width", "layers", "heads", "length", "vocab")))
        rows = torch.randint(shape["vocab"], (2, shape["rows"], shape["length"]))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    compiled = torch.compile(model)
    while True:
        for ids, targets in zip(rows[0].split(shape["microbatch"]), rows[1].split(shape["microbatch"]), strict=True):
            with torch.autocast("cuda", torch.bfloat16, enabled=gpu):
                loss = compiled(ids, targets) * len(ids) / shape["rows"]
            loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        turns.step_done()


if __name__ == "__main__":
    main()
