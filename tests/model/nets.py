import torch

from llm.config.model import ModelConfig
from llm.model.transformer import Transformer
from llm.parallel.plan import initialize

SMALL = {"d_model": 32, "n_layers": 2, "n_heads": 4, "vocab_size": 101, "init": {"std": 0.15}}


def build(length=24, seed=0, **settings):
    with torch.device("meta"):
        net = Transformer(ModelConfig(**SMALL | settings), length)
    initialize(net.to_empty(device="cpu"), seed)
    return net


def scramble_vectors(net):
    """Biases start at 0 and gains at 1, where a mix-up would not show."""
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for parameter in (p for p in net.parameters() if p.ndim == 1):
            parameter.add_(0.2 * torch.randn(parameter.shape, generator=generator))
    return net


def tokens(rows=3, length=24, seed=0):
    return torch.randint(101, (rows, length), generator=torch.Generator().manual_seed(seed))


def batch_of(objective, ids, labels=None, lengths=None):
    lengths = torch.full((len(ids),), ids.shape[1]) if lengths is None else lengths
    batch = {"input_ids": ids, "labels": ids if labels is None else labels, "lengths": lengths}
    batch = objective.prepare(batch | {"places": torch.arange(len(ids)), "counts": {"tokens": int(lengths.sum())}})
    return batch | {"totals": batch["counts"]}


def close(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)
