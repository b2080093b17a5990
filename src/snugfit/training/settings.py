"""A finished plan, as the loop receives it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Settings:
    method: str
    precision: str
    micro_batch_tokens: int  # 1 gives every sample a pass of its own, as the plain path needs
    recompute_layers: int
    offload: bool = False
    offload_optimizer: bool = False
    share_prefixes: bool = True
    sharding: str = "replicate"
    count: int = 1
    sampling_batch: int | None = None  # for an objective that samples
    compile: bool = False

    @property
    def sharded(self) -> bool:
        return self.sharding == "shard"
