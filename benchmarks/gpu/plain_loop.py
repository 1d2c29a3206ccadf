"""A peer: a plain PyTorch loop, with the model and its loss compiled whole, fused AdamW and the fastest attention."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.common import log_progress, median_seconds
from benchmarks.gpu.peer import Peer
from benchmarks.gpu.plain_model import PlainModel
from benchmarks.gpu.steps import TOTAL_STEPS

GPU_BACKENDS = {"flash": SDPBackend.FLASH_ATTENTION, "cudnn": SDPBackend.CUDNN_ATTENTION}


def fastest_attention(peer: Peer) -> str:
    """The name of the backend with the fastest forward and backward pass at the model's shape."""
    if not peer.gpu:
        return "flash"
    model = peer.config.model

    def random_heads(count: int) -> Tensor:
        shape = (peer.microbatch_size, peer.config.max_seq_len, count, model.head_size)
        return torch.randn(shape, device=peer.device, dtype=peer.dtype).transpose(1, 2).requires_grad_()

    q, k, v = map(random_heads, (model.n_heads, model.kv_heads, model.kv_heads))

    def attend(backend: SDPBackend) -> None:
        with sdpa_kernel(backend):
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=model.kv_heads != model.n_heads)
        torch.autograd.grad(mixed, (q, k, v), mixed)

    seconds: dict[str, float] = {}
    for name, backend in GPU_BACKENDS.items():
        try:
            seconds |= median_seconds({name: functools.partial(attend, backend)}, rounds=10, gpu=True)
        except RuntimeError as error:
            log_progress(f"{name} attention does not run here: {error}")
    if not seconds:
        peer.give_up("Neither flash nor cuDNN attention runs on this GPU.")
    return min(seconds, key=seconds.__getitem__)


def convert_to_float8(blocks: nn.Module, recipe: str, emulate: bool) -> None:
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    settings = vars(Float8LinearConfig.from_recipe_name(recipe)) | {"emulate": emulate}
    convert_to_float8_training(blocks, config=Float8LinearConfig(**settings))


def main() -> None:
    peer = Peer()
    config = peer.config
    if config.model.moe and not hasattr(torch, "_grouped_mm"):
        peer.give_up("This torch has no grouped matmul.")
    if peer.gpu:
        torch.set_float32_matmul_precision("high")
    attention = fastest_attention(peer) if "attention" in config.model.mixers else None
    with peer.device:
        backend = GPU_BACKENDS[attention or "flash"]
        model = PlainModel(config.model, peer.padded_vocab_size, config.max_seq_len, peer.dtype, backend)
    if config.float8:
        convert_to_float8(model.blocks, config.float8, emulate=not peer.gpu)
    stopwatch = peer.stopwatch(model, config.model, f"fused AdamW, {attention or 'windowed'} attention")
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    compiled = torch.compile(model, dynamic=False, disable=not peer.compile)

    microbatches = peer.batch_size // peer.microbatch_size
    for step in range(1, TOTAL_STEPS + 1):
        for _ in range(microbatches):
            with torch.autocast(peer.device.type, torch.bfloat16, enabled=peer.gpu):
                loss = compiled(*peer.random_tokens(peer.device))
            (loss / microbatches).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        stopwatch.step_done(step, loss.item)


if __name__ == "__main__":
    main()
