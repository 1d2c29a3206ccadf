"""The `parallelism` section."""

from typing import Literal, Self

from pydantic import PositiveInt, model_validator

from llm.config.base import Section, require


class ParallelConfig(Section):
    strategy: Literal["ddp", "fsdp", "hybrid"] = "ddp"
    shard_degree: PositiveInt | None = None
    expert_degree: PositiveInt = 1
    recompute: Literal["none", "full"] = "none"

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        require(
            (self.shard_degree is None or self.strategy == "hybrid", "shard_degree", "needs strategy: hybrid"),
            (self.expert_degree == 1 or self.strategy != "ddp", "expert_degree", "needs strategy: fsdp or hybrid"),
        )
        return self

    def degrees(self, world: int, ranks_per_node: int) -> tuple[int, int]:
        """How many copies of the model there are, and over how many ranks each is sharded."""
        shard = {"ddp": 1, "fsdp": world, "hybrid": self.shard_degree or ranks_per_node}[self.strategy]
        experts = self.expert_degree
        require(
            (world % shard == 0, "parallelism.shard_degree", f"{shard} does not divide the {world} ranks"),
            (
                shard % experts == 0,
                "parallelism.expert_degree",
                f"{experts} does not divide the {shard} sharding ranks",
            ),
        )
        return world // shard, shard
