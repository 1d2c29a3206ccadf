import torch

from llm.config.model import ModelConfig
from llm.model.transformer import HeadSpec, Transformer
from llm.parallel.parallelize import init_weights

SMALL = {"d_model": 32, "n_layers": 2, "n_heads": 4, "vocab_size": 101, "init": {"std": 0.15}}


def build(length=24, seed=0, head_spec=None, **settings):
    with torch.device("meta"):
        net = Transformer(ModelConfig(**SMALL | settings), length, head_spec or HeadSpec())
    init_weights(net.to_empty(device="cpu"), seed)
    return net


def scramble_vectors(net):
    """Biases start at 0 and gains at 1, where a mix-up would not show."""
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for parameter in (p for p in net.parameters() if p.ndim == 1):
            parameter.add_(0.2 * torch.randn(parameter.shape, generator=generator))
    return net


def open_gates(net):
    """A flow's network starts as the identity, which would hide everything in its blocks."""
    generator = torch.Generator().manual_seed(2)
    with torch.no_grad():
        for name, parameter in net.named_parameters():
            if "modulation" in name:
                parameter.add_(0.3 * torch.randn(parameter.shape, generator=generator))
    return net


def fit(net, objective, draw_rows, steps, lr=1e-2):
    optimizer = torch.optim.AdamW(net.parameters(), lr=lr, betas=(0.9, 0.95), weight_decay=0, fused=True)
    for step in range(steps):
        rows = draw_rows()
        optimizer.param_groups[0]["lr"] = lr * min(1, 2 * (1 - step / steps))
        objective(net, batch_of(objective, rows, start=step * len(rows))).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return net.eval()


def tokens(rows=3, length=24, seed=0):
    return torch.randint(101, (rows, length), generator=torch.Generator().manual_seed(seed))


def batch_of(objective, ids, labels=None, lengths=None, start=0, **more):
    lengths = torch.full((len(ids),), ids.shape[1]) if lengths is None else lengths
    batch = {"input_ids": ids, "labels": ids if labels is None else labels, "lengths": lengths, **more}
    batch = objective.prepare(
        batch | {"places": start + torch.arange(len(ids)), "counts": {"tokens": int(lengths.sum())}}
    )
    return batch | {"totals": batch["counts"]}


def close(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)
