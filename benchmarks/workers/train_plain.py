"""Trains a GPT in plain PyTorch, compiled whole, with fused attention and fused AdamW."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.workers.step_channel import StepChannel


class Block(nn.Module):
    """A pre-norm transformer block without biases."""

    def __init__(self, width: int, n_heads: int) -> None:
        super().__init__()
        self.n_heads = n_heads
        self.attention_norm = nn.LayerNorm(width, bias=False)
        self.ffn_norm = nn.LayerNorm(width, bias=False)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.up = nn.Linear(width, 4 * width, bias=False)
        self.down = nn.Linear(4 * width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.n_heads, -1))
        q, k, v = qkv.permute(2, 0, 3, 1, 4)  # each [batch, heads, length, head_size]
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.ffn_norm(x))))


class GPT(nn.Module):
    """A GPT with learned positions and tied embeddings. Its forward pass returns the loss."""

    def __init__(self, width: int, n_layers: int, n_heads: int, seq_len: int, vocab_size: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocab_size, width)
        self.positions = nn.Embedding(seq_len, width)
        self.blocks = nn.Sequential(*(Block(width, n_heads) for _ in range(n_layers)))
        self.norm = nn.LayerNorm(width, bias=False)
        for parameter in self.parameters():
            if parameter.ndim > 1:
                nn.init.normal_(parameter, std=0.02)

    def forward(self, input_ids: Tensor, targets: Tensor) -> Tensor:
        x = self.embedding(input_ids) + self.positions.weight
        logits = F.linear(self.norm(self.blocks(x)), self.embedding.weight)
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def main() -> None:
    channel = StepChannel()
    shape = channel.settings["shape"]
    gpu = channel.settings["gpu"]
    batch_size = shape["rows"]

    torch.set_float32_matmul_precision("high" if gpu else "highest")
    with torch.device("cuda" if gpu else "cpu"):
        model = GPT(shape["width"], shape["layers"], shape["heads"], shape["length"], shape["vocab"])
        all_inputs, all_targets = torch.randint(shape["vocab"], (2, batch_size, shape["length"]))
    microbatches = list(zip(all_inputs.split(shape["microbatch"]), all_targets.split(shape["microbatch"]), strict=True))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    compiled_model = torch.compile(model)

    while True:
        for input_ids, targets in microbatches:
            with torch.autocast("cuda", torch.bfloat16, enabled=gpu):
                loss = compiled_model(input_ids, targets) * len(input_ids) / batch_size
            loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        channel.step_done()


if __name__ == "__main__":
    main()
