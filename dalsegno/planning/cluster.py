"""The devices that `dalsegno plan` plans for."""

from dataclasses import dataclass

import torch

from dalsegno.planning.host_memory import host_memory
from llm.errors import UserError
from llm.kernels.hardware import GPUS, data_sheet, measured_flops


@dataclass(frozen=True)
class Cluster:
    """Some number of equal devices. On a CPU, each rank counts as a device."""

    name: str
    count: int
    per_node: int
    memory: float  # bytes of one device
    flops: float  # peak FLOP/s of one device

    @property
    def gpu(self) -> bool:
        return self.name != "cpu"


def describe_cluster(name: str, count: int, per_node: int, memory_gb: float | None, tflops: float | None) -> Cluster:
    """A cluster of the named GPU or of `cpu`. A figure left out comes from the data sheet, or from this machine."""
    per_node = min(per_node, count)
    if name.lower() == "cpu":
        memory = memory_gb * 1e9 if memory_gb else host_memory() / per_node
        flops = tflops * 1e12 if tflops else measured_flops(torch.device("cpu"), torch.float32) / per_node
        return Cluster("cpu", count, per_node, memory, flops)

    sheet = data_sheet(name)
    if sheet is not None:
        sheet_tflops, sheet_gb = sheet
        tflops = tflops or sheet_tflops
        memory_gb = memory_gb or sheet_gb
    if not memory_gb or not tflops:
        raise UserError(f"--device {name} is not one of cpu, {', '.join(GPUS)}. Give its --memory-gb and --tflops.")
    return Cluster(name, count, per_node, memory_gb * 1e9, tflops * 1e12)
