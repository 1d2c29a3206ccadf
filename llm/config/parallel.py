"""The `parallelism` section."""

from typing import Literal, Self

from pydantic import NonNegativeInt, PositiveInt, model_validator

from llm.config.base import Section, require

_NEED_SHARDING = (
    "tensor_degree", "expert_degree", "cpu_offload", "reshard_after_forward", "prefetch_blocks", "defer_gradient_sync"
)  # fmt: skip


class ParallelConfig(Section):
    strategy: Literal["ddp", "fsdp", "hybrid"] = "ddp"
    shard_degree: PositiveInt | None = None
    tensor_degree: PositiveInt = 1
    expert_degree: PositiveInt = 1
    recompute: Literal["none", "full", "selective"] = "none"
    recompute_every: PositiveInt = 1
    cpu_offload: bool = False
    reshard_after_forward: bool = True
    prefetch_blocks: NonNegativeInt = 0
    defer_gradient_sync: bool = False

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        usual = {key: getattr(self, key) == type(self).model_fields[key].default for key in _NEED_SHARDING}
        require(
            (self.shard_degree is None or self.strategy == "hybrid", "shard_degree", "needs strategy: hybrid"),
            (self.recompute_every == 1 or self.recompute != "none", "recompute_every", "needs recompute to be on"),
            *((usual[key] or self.strategy != "ddp", key, "needs strategy: fsdp or hybrid") for key in usual),
        )
        return self

    def recompute_in(self, layer: int) -> str:
        return self.recompute if layer % self.recompute_every == 0 else "none"

    def degrees(self, world: int, ranks_per_node: int) -> tuple[int, int]:
        """How many copies of the model there are, and over how many tensor-parallel groups each is sharded."""
        tensor, experts = self.tensor_degree, self.expert_degree
        require((world % tensor == 0, "parallelism.tensor_degree", f"{tensor} does not divide the {world} ranks"))
        in_a_node = self.shard_degree or max(ranks_per_node // tensor, 1)
        shard = {"ddp": 1, "fsdp": world // tensor, "hybrid": in_a_node}[self.strategy]
        copy = shard * tensor
        require(
            (world % copy == 0, "parallelism.shard_degree", f"{copy} ranks to a copy do not divide the {world} ranks"),
            (copy % experts == 0, "parallelism.expert_degree", f"{experts} does not divide the {copy} sharding ranks"),
        )
        return world // copy, shard
