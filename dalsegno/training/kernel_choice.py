"""Choose the kernels for attention and the loss. Where two could serve, a race at start-up decides."""

import importlib.util
import logging
from typing import Any

import torch

from dalsegno.config.run import RunConfig
from dalsegno.planning.machine import Machine
from dalsegno.training.kernel_trials import race_attention, race_loss
from llm.errors import UserError
from llm.kernels.choice import Kernels, LossKernel
from llm.kernels.race import KernelResult
from llm.model.mixers.masks import can_use_flex, can_use_varlen

log = logging.getLogger("dalsegno")


def choose_kernels(config: RunConfig, machine: Machine, rows: int) -> Kernels:
    """The kernels for microbatches of `rows` sequences. The config's vocabulary size must be set."""
    attention = {}
    for kind in _attention_kinds(config):
        names = attention_candidates(config, machine, kind)
        if names == ["flex"] and config.attention_kernel != "flex":
            attention[kind] = "flex"  # it has no rival, and a check would compile it twice
        elif names:
            results = race_attention(config, machine, rows, kind, names)
            if winner := _winner("attention_kernel", config.attention_kernel, results, config.deterministic):
                attention[kind] = winner

    candidates = loss_candidates(config, machine)
    loss: Any = candidates[0]
    if "triton" in candidates:
        results = race_loss(config, machine, rows, candidates)
        loss = _winner("loss_kernel", config.loss_kernel, results, config.deterministic) or "eager"
    if machine.device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(machine.device)
    return Kernels(attention, loss)


def check_kernels(config: RunConfig, machine: Machine, rows: int) -> dict[str, list[KernelResult]]:
    """Check every kernel that the run could choose against its plain version, by what it computes."""
    results = {}
    for kind in _attention_kinds(config):
        if names := attention_candidates(config, machine, kind):
            results[kind] = race_attention(config, machine, rows, kind, names)
    results["loss"] = race_loss(config, machine, rows, loss_candidates(config, machine))
    return results


def describe_kernels(kernels: Kernels) -> list[str]:
    """Phrases for the start-up summary."""
    labels = {"attention": "attention", "window": "windowed attention"}
    phrases = [f"{name} {labels[kind]}" for kind, name in kernels.attention.items()]
    if kernels.loss == "triton":
        phrases.append("Triton loss")
    return phrases


def attention_candidates(config: RunConfig, machine: Machine, kind: str) -> list[str]:
    """The kernels that may serve this kind of attention layer. With none, the choice is left to torch.

    A kernel named in the config is the only candidate, unless the layer has a mask that it does not take.
    """
    model = config.model
    wanted = config.attention_kernel
    gpu = machine.device.type == "cuda"
    half_precision = machine.precision != "fp32"
    flex = can_use_flex(model, machine.device, training=True)
    if wanted == "flex" and not flex:
        raise UserError("attention_kernel: flex needs a GPU, heads of 16 channels or more, and no attention dropout.")
    if wanted in ("flex", "math"):
        return [wanted]

    has_window = kind == "window" and model.window_size < config.max_seq_len - 1
    changes_scores = model.positions == "alibi" or model.attention_soft_cap is not None
    if has_window or changes_scores or config.data.document_masking:
        names = ["flex"] if flex else []
        if half_precision and can_use_varlen(model, machine.device, training=True):
            names.insert(0, "flash")
    elif wanted == "auto":
        names = ["flash", "cudnn"] if gpu and half_precision and not config.deterministic else []
    elif wanted == "flash" and model.attention_dropout and not gpu:
        names = []  # a CPU's flash attention has no dropout
    else:
        names = [wanted]

    if wanted in names:
        return [wanted]
    if wanted != "auto":
        log.warning(f"attention_kernel: {wanted} cannot take the mask or dropout of the `{kind}` layers here.")
    return names


def loss_candidates(config: RunConfig, machine: Machine) -> list[LossKernel]:
    in_torch: LossKernel = "compiled" if machine.compile else "eager"
    has_triton = machine.device.type == "cuda" and importlib.util.find_spec("triton") is not None
    if config.loss_kernel == "triton":
        if not has_triton:
            raise UserError("loss_kernel: triton needs a GPU and Triton. Set it to auto.")
        return ["triton"]
    if config.loss_kernel == "auto" and has_triton and config.parallelism.tensor_degree == 1:
        return ["triton", in_torch]
    return [in_torch]


def _attention_kinds(config: RunConfig) -> list[str]:
    return [kind for kind in ("attention", "window") if kind in config.model.mixers]


def _winner(key: str, wanted: str, results: list[KernelResult], deterministic: bool) -> str | None:
    """The fastest kernel without a fault. A deterministic run takes the first, since times differ between launches."""
    for result in results:
        if result.fault and result.name == wanted:
            raise UserError(f"{key}: {result.name} {result.fault} on this device, shape and precision. Set it to auto.")
        if result.fault:
            log.warning(f"{key}: {result.name} {result.fault}, so it is not used.")
    times = {result.name: result.seconds for result in results if result.seconds is not None}
    if deterministic:
        return next(iter(times), None)
    return min(times, key=times.__getitem__, default=None)
