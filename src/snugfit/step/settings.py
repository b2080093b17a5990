"""The settings of a step, which the planner chooses and the trainer follows."""

from dataclasses import dataclass

from snugfit.recipe.methods import Method, method_named


@dataclass(frozen=True)
class Settings:
    """How a run's steps are computed: its tuning method, its precision and its choices for saving memory.

    These are the recipe's keys, mostly those under `fit`, with every `auto` resolved. run.json stores them as `fit`.
    """

    method: str
    precision: str
    micro_batch_tokens: int  # With 1, every sample gets a pass of its own, as the plain path needs.
    recompute_layers: int
    offload: bool = False
    offload_optimizer: bool = False
    share_prefixes: bool = True
    sharding: str = "replicate"
    count: int = 1
    sampling_batch: int | None = None  # how many responses are sampled at once, if the objective samples
    gather_to_sample: bool = False  # whether each process of a sharded run holds the whole model while it samples
    recompute_span: int = 1
    compile: bool = False
    # The pass length in tokens that `recompute_layers` was chosen for. If set, shorter passes recompute fewer layers.
    planned_tokens: int | None = None
    plain_kernels: tuple[str, ...] = ()  # the fast kernels that are turned off
    stream_layers: int = 0
    stream_from_disk: bool = False  # whether the streamed weights wait on disk, instead of in host memory
    teacher_weights: str | None = None  # how a separate teacher model is stored; see `objective.teacher_weights`
    keep_attention: bool = False
    keep_prefix: bool = False
    int8: str = "none"  # which frozen matmuls run in 8 bits; see `train.int8`

    def __post_init__(self) -> None:
        object.__setattr__(self, "plain_kernels", tuple(self.plain_kernels))  # run.json stores it as a list.

    @property
    def tuning_method(self) -> Method:
        method = method_named(self.method)
        return method.with_int8_base() if self.int8 == "all" else method

    @property
    def sharded(self) -> bool:
        return self.sharding == "shard"

    @property
    def can_stream(self) -> bool:
        return self.tuning_method.has_adapter and not self.sharded

    def recomputed_in(self, tokens: int, layers: int) -> int:
        """Return how many of the model's `layers` use gradient checkpointing in a pass of this many `tokens`.

        A pass that is shorter than planned has memory to spare: at half the length, twice as many layers can keep their
        activations.
        """
        if not self.planned_tokens or tokens >= self.planned_tokens:
            return self.recompute_layers
        return max(0, layers - (layers - self.recompute_layers) * self.planned_tokens // tokens)
