"""The memory that a rank needs, worked out without a device.

Sizes of state are counted. Activations are those that autograd keeps when each kind of block runs on fake tensors,
so they follow the model's code. Compiled blocks keep somewhat less.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode

from llm.config.parallel import ParallelConfig
from llm.model.feed_forwards.backends import looped_experts
from llm.model.feed_forwards.moe import Experts
from llm.model.mixers.masks import Mask
from llm.model.transformer import Block, Transformer
from llm.objectives.fused_loss import tokens_per_chunk
from llm.parallel.matrices import MAX_ROUND_ELEMENTS


class Memory(NamedTuple):
    """Bytes at the peak of a step."""

    weights: int  # with those gathered for use
    gradients: int
    optimizer: int
    averages: int
    activations: int  # with the loss's chunk, or whatever else is in passing at the peak

    @property
    def total(self) -> int:
        return sum(self)


class Need(NamedTuple):
    """What a run asks for, besides the network."""

    parallel: ParallelConfig
    shards: int
    replicas: int
    dtype: torch.dtype
    gpu: bool
    compile: bool
    optimizer_floats: int  # over the whole model
    orthogonalised: int  # Muon's parameters
    averages: int  # those on the device


class Estimator:
    def __init__(self, net: Transformer, gpu: bool, dtype: torch.dtype) -> None:
        """The network may be on the meta device."""
        self.net, kinds = net, dict[tuple[Any, ...], int]()
        self.kept = []  # for each block, bytes that a row keeps
        for layer, block in enumerate(net.blocks):
            kind = net.config.mixer(layer), type(block.ffn)
            kinds[kind] = kinds.get(kind) or _kept_by_block(net, layer, gpu, dtype)
            self.kept.append(kinds[kind])

    def memory(self, need: Need, rows: int, accumulates: bool) -> Memory:
        net, parallel, size = self.net, need.parallel, need.dtype.itemsize
        sharded, split = parallel.strategy != "ddp", parallel.tensor_degree
        own = net.parameter_count() / (need.shards * split)
        resident = 0 if parallel.cpu_offload and need.gpu else 4 * own
        blocks = [_gathered(block, parallel) for block in net.blocks]
        outside = (net.parameter_count() - _count(net.blocks)) / split
        output = net.embedding.weight.numel() / split

        if sharded:
            held = sum(blocks) if not parallel.reshard_after_forward else (2 + parallel.prefetch_blocks) * max(blocks)
            gathered = size * (outside + min(held, sum(blocks)))
            # A group's gradients, their float32 copy for the reduction, and the copy of the group before.
            on_the_way = (size + 8) * max(blocks)
            reducing = max(on_the_way, (size + 4) * outside + 4 * max(blocks))
            whole = 4 * (outside + sum(blocks)) if parallel.defer_gradient_sync and accumulates else 0
        else:
            gathered, reducing = 0 if size == 4 else size * sum(blocks), 4 * output  # autocast's copies
            on_the_way = 0.0
            whole = 4 * own if need.replicas > 1 else 0  # DDP's buckets
        optimizer = resident * need.optimizer_floats / net.parameter_count()

        kept, replayed = self._kept(need, rows)
        tokens = rows * net.max_seq_len * net.head_spec.heads
        ids = len(net.embedding.weight) // split
        fast_loss = need.gpu and (need.compile or split == 1)  # compiled, or the Triton kernel
        logits = min(tokens_per_chunk(ids, fast_loss), tokens) * ids
        in_place = (
            need.compile or fast_loss or (size == 4 and not need.gpu and not net.config.logit_soft_cap and split == 1)
        )
        loss = logits * (size * (1 + need.gpu) if in_place else size + 20) + output * (4 + (size < 4) * size)
        # Muon holds a batch, two iterates and a Gram matrix, in bfloat16 on a GPU.
        muon_batch = min(need.orthogonalised / (need.shards * split * need.replicas), MAX_ROUND_ELEMENTS)
        updating = 4 * muon_batch * (2 if need.gpu else 4)

        earlier = resident if accumulates else 0
        moments = [
            (gathered, earlier, kept + loss),  # at the loss
            (gathered, earlier + size * output + on_the_way, kept + replayed),  # just after it
            (gathered * sharded, resident + reducing, 0),  # at the end of the backward pass
            (0, resident, updating),
        ]
        extra, gradients, passing = max(moments, key=sum)
        parts = resident + extra, gradients + whole, optimizer, resident * need.averages, passing
        return Memory(*map(int, parts))

    def _kept(self, need: Need, rows: int) -> tuple[float, float]:
        """What the forward pass leaves, and what one block's backward pass adds to that."""
        net, config, split, size = self.net, self.net.config, need.parallel.tensor_degree, need.dtype.itemsize
        stream = net.max_seq_len * config.d_model * size  # one row of the residual stream
        narrow = (
            net.max_seq_len * size * (2 * config.head_size * (config.n_heads + config.kv_heads) + 3 * config.d_model)
        )
        kept, replayed = 0.0, max(self.kept) / split / 3
        for layer, full in enumerate(self.kept):
            own = full / split + (2 * stream * (1 - 1 / split))  # each layer keeps the sequence that it gathered
            recompute = need.parallel.recompute_in(layer)
            kept += {"none": own, "full": stream / split, "selective": min(narrow / split, own)}[recompute]
            replayed = replayed if recompute == "none" else max(replayed, 4 / 3 * own)
        ends = (
            stream * net.head_spec.heads * (2 + 8 / size / split)
        )  # the last norm, and the loss's input and its gradient
        return rows * (kept + ends), rows * replayed


def _count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _gathered(block: nn.Module, parallel: ParallelConfig) -> float:
    experts = sum(_count(module) for module in block.modules() if isinstance(module, Experts))
    return experts / parallel.expert_degree + (_count(block) - experts) / parallel.tensor_degree


def _kept_by_block(net: Transformer, layer: int, gpu: bool, dtype: torch.dtype) -> int:
    """For one row: what two rows keep, less what one does, which leaves out the weights and the masks."""
    # A GPU's kernels keep no matrix of scores, where a CPU's would for these settings.
    config = net.config.model_copy(update={"attention_dropout": 0.0, "attention_soft_cap": None}) if gpu else net.config
    sizes = []
    with FakeTensorMode(), torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        shell = Transformer(config.model_copy(update={"n_layers": 0}), net.max_seq_len, net.head_spec)
        block = Block(config, layer, net.head_spec)
        for module in block.modules():
            if isinstance(module, Experts):
                module.backend = looped_experts
        for rows in (1, 2):
            tokens = torch.zeros(rows, net.max_seq_len, dtype=torch.int64)
            time = torch.zeros(rows) if net.head_spec.cond_dim else None
            context = shell._context(tokens, tokens[:1], None, None, time, None)
            context = context._replace(masks=dict.fromkeys(context.masks, Mask())) if gpu else context
            storages: dict[int, Any] = {}

            def note(tensor: Tensor, storages: dict[int, Any] = storages) -> None:
                storages[id(tensor.untyped_storage())] = tensor.untyped_storage()

            with torch.autograd.graph.saved_tensors_hooks(note, lambda _: torch.empty(0)):
                block(torch.zeros(*tokens.shape, config.d_model, dtype=dtype, requires_grad=True), context, None)
            sizes.append(sum(storage.nbytes() for storage in storages.values()))
    return sizes[1] - sizes[0]
