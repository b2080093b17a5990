"""The recipe's keys, types and defaults. The docstrings are shown in errors and in docs/recipe.md."""

import re
from collections.abc import Callable
from operator import attrgetter
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_serializer, model_validator

from snugfit.files.python_functions import as_locations
from snugfit.files.python_rows import as_files
from snugfit.recipe.methods import METHODS, Method, method_named
from snugfit.recipe.objective_records import OBJECTIVES, ObjectiveRecord
from snugfit.recipe.optimizers import OPTIMIZERS
from snugfit.recipe.value_types import (
    Auto,
    Count,
    Duration,
    Name,
    Names,
    Natural,
    NonNegative,
    Numeric,
    OneOf,
    Positive,
    Share,
    Size,
    Source,
    as_list,
    as_names,
    as_words,
    check_shares,
    check_weights,
)


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True, protected_namespaces=()
    )


class Data(Section):
    train: Source = None
    """A file, a glob, a list of them, a hub data set's id, a source folder, git:FOLDER, or rows from Python."""
    validation: Source = None
    """Validation rows, given like `data.train`."""
    test: Source = None
    """Test rows, given like `data.train`. They are never trained on."""
    exclude: Names = ()
    """Files of a source folder or a history to leave out, written as in .gitignore: [docs/, "*_test.go"]."""
    rows: Literal["auto", "text", "infill", "next_edit"] = "auto"
    """What a repository becomes: plain `text`, `infill` rows as editors ask for completions, or `next_edit` rows from
    its commits. `auto` is `infill`, unless `data.fim` is set."""
    where: dict[str, Any] = Field(default_factory=dict)
    """Keep only the rows whose columns have these values, such as {resolved: true}. A list allows any of its values."""
    prompt: str | None = None
    """A template that builds the prompt from columns, such as "Convert: {python_code}"."""
    completion: str | None = None
    """A template that builds the answer from columns, such as "{triton_code}"."""
    system: str | None = None
    """A system prompt for the rows that have none."""
    max_length: Annotated[int, Field(ge=2), Numeric] = 4096
    """The most tokens in a row."""
    max_prompt_length: Count | None = None
    """Rows whose prompt has more tokens are dropped."""
    max_completion_length: Count | None = None
    """Rows whose answer has more tokens are dropped."""
    max_validation_rows: Count | None = None
    """The most rows to validate on."""
    overlong: Literal["auto", "drop", "truncate"] = "auto"
    """What happens to a row over `data.max_length`. `auto` drops it, but stops the job if over half are too long."""
    dedup: Literal["exact", "near", "none"] = "exact"
    """Which repeated rows are dropped."""
    decontaminate: Names = ()
    """Task files whose problems must not be trained on, besides those of `eval.tasks`."""
    split: Auto | Annotated[tuple[Share, Share, Share], AfterValidator(check_shares)] = "auto"
    """The shares for training, validation and test, such as [0.8, 0.1, 0.1]."""
    split_by: Name = "auto"
    """A column, such as db_id, whose rows stay together in one split; or `time`, which holds out the newest rows.
    `auto` keeps together the rows of one prompt, source file or session."""
    weights: Annotated[tuple[float, ...], BeforeValidator(check_weights)] = ()
    """The share of the training tokens for each source in `data.train`. By default an epoch uses each row once."""
    replay: Annotated[float, Field(ge=0, lt=1), Numeric] = 0.0
    """The share of the training rows that are the starting model's own answers to general prompts."""
    sample: Count | None = None
    """Train on only this many rows, chosen as `data.stratify` says."""
    stratify: Name = "auto"
    """The column whose values keep their proportions in `data.sample`; `auto` is the first tool that a row calls."""
    bad_rows: Literal["error", "skip"] = "error"
    """Whether a row that cannot be read stops the job, or is counted and listed."""
    secrets: Literal["redact", "drop", "warn", "keep"] = "redact"
    """What happens to a row that seems to hold a key or a token. Such a file in a source tree is always skipped."""
    fim: Share = 0.0
    """The share of source text that is turned into fill-in-the-middle rows."""

    @property
    def removes_secrets(self) -> bool:
        return self.secrets in ("redact", "drop")

    @model_validator(mode="before")
    @classmethod
    def _keep_meaning_of_fim(cls, values: Any) -> Any:
        """`data.fim` is a share of plain text, so a recipe that sets it, even to 0, asks for such rows."""
        return {"rows": "text"} | values if isinstance(values, dict) and "fim" in values else values

    @model_validator(mode="before")
    @classmethod
    def _store_python_rows(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        redacts = values.get("secrets") not in ("warn", "keep")
        sources = [name for name in ("train", "validation", "test") if name in values]
        return values | {name: as_files(values[name], f"data.{name}", redacts=redacts) for name in sources}


class Tuning(Section):
    method: Annotated[str, BeforeValidator(OneOf(["auto"], METHODS))] = "auto"
    """What is trained; `auto` is LoRA if it fits, else QLoRA."""
    rank: Count = 16
    """The adapter's rank."""
    alpha: Auto | Positive = "auto"
    """The adapter's output is scaled by alpha / rank; `auto` is twice the rank."""
    dropout: Annotated[float, Field(ge=0, lt=1), Numeric] = 0.0
    """Dropout on the adapter's input."""
    targets: (
        Literal["auto", "all-linear"] | Annotated[tuple[Name, ...], Field(min_length=1), BeforeValidator(as_names)]
    ) = "auto"
    """The names of the modules to adapt. `all-linear` is every linear layer but the head and a MoE's router. `auto`
    also leaves out `kv_b_proj` and `shared_expert_gate`, whose adapters vLLM ignores. Names that all begin with
    `peft:` go to peft unchanged."""
    expert_rank: Auto | Natural = "auto"
    """The rank of each expert's adapter in a MoE; 0 leaves the experts alone. `auto` is `rank` divided by the number
    of active experts, or 0 with a list of `targets`."""
    quantize_experts: Auto | bool = "auto"
    """Whether QLoRA stores a MoE's experts in 4 bits too; `auto` means true."""
    double_quant: bool = True
    """Whether QLoRA quantizes its quantization constants too."""
    adapter: Name | None = None
    """An adapter, or a run folder, to start from."""


def _check_function(value: str, built_in: tuple[str, ...] = ("bash", "python")) -> str:
    """Accept one of the names `built_in`, or the location of a user's function."""
    if value not in built_in and not re.fullmatch(r".+\.(py|pickle):[^\W\d]\w*", value):
        raise ValueError(f"must be `{'`, `'.join(built_in)}` or a function, written as file.py:name")
    return value


def _check_sandbox(value: Any) -> Any:
    if not (isinstance(value, str) and re.fullmatch(r"auto|none|harbor:\S+", value)):
        raise ValueError("must be `auto`, `none` or harbor:NAME")
    return value


def _check_rewards(given: Any) -> Any:
    """Check `objective.reward`, which is kept as a string if it names one reward, and as a tuple if several."""
    rewards = as_list(as_locations(given))
    if not (isinstance(rewards, list) and rewards and all(isinstance(one, str) for one in rewards)):
        raise ValueError("must be `tests`, a function, or a list of those")
    for one in rewards:
        _check_function(one, ("tests",))
    if len(set(rewards)) < len(rewards):
        raise ValueError("must name each reward once")
    return rewards[0] if len(rewards) == 1 else rewards


_Tool = Annotated[str, AfterValidator(_check_function)]


class ObjectiveKeys(Section):
    name: Annotated[str, BeforeValidator(OneOf(OBJECTIVES))] = "sft"
    """The training objective. A key of this section is refused if it does not apply to that objective."""
    group_size: Count = 8
    """Answers sampled for each prompt; 1 for sdft and distill."""
    select_prompts: bool = True
    """Whether a step replaces groups that teach nothing, and mostly skips prompts that are always or never solved."""
    temperature: Positive = 1.0
    """The temperature for sampling, which also applies to the probabilities in the loss."""
    max_new_tokens: Count = 512
    """The most tokens in a response, over all its turns and with the tools' output; 16,384 with `bash`."""
    reward: Annotated[str | tuple[str, ...], BeforeValidator(_check_rewards)] = "tests"
    """`tests` gives 1 to an answer that passes its task; or your own function, as file.py:name; or a list of those."""
    reward_weights: tuple[Annotated[float, Field(ge=-1e6, le=1e6), Numeric], ...] = ()
    """A weight for each reward in the list. A response's reward is their weighted sum; by default each counts once."""
    success_score: Annotated[float, Numeric] = 1.0
    """The lowest reward with which an answer counts as passing."""
    tools: Annotated[tuple[_Tool, ...], BeforeValidator(as_list), BeforeValidator(as_locations)] = ()
    """What a response may call: `bash`, a shell that lasts for the episode; `python`, which runs code in the sandbox;
    and your functions or environment classes, as file.py:name."""
    max_turns: Count = 4
    """With tools, the most turns that the model takes in one response; 30 with `bash`."""
    max_parallel_calls: Count = 1
    """With tools, the most calls that are run from one turn."""
    function_timeout: Positive | None = None
    """The most seconds that one call of your reward function or tool, or one `bash` command, may take."""
    beta: NonNegative = 0.0
    """The weight of the KL penalty that keeps the model's output close to the starting model's. For dpo, the
    default is 0.1."""
    clip: Positive = 0.2
    """PPO's epsilon: the ratio of a token's probability to the sampler's is clipped to 1 plus or minus this."""
    divergence: Literal["forward_kl", "reverse_kl", "jsd"] = "reverse_kl"
    """The divergence between the student's and the teacher's distributions; `forward_kl` for sdft, and for distill
    with a local teacher."""
    top_k: Count | None = 20
    """The divergence uses the student's k likeliest tokens and the sum of the rest; null, as for sdft and distill,
    uses all."""
    teacher_rate: Share = 0.05
    """The share by which the teacher's weights move towards the student's in each update; 0.01 for sdft."""
    generate_from_teacher: bool = False
    """Whether the answers are sampled from the teacher instead of the student."""
    teacher: Name | None = None
    """The model to learn from: a hub id, a model's folder, a run folder, or openai:NAME with `teacher_url`."""
    teacher_url: Name | None = None
    """The address of the vLLM server that has the teacher."""
    teacher_weights: Literal["auto", "whole", "4bit", "streamed", "disk"] = "auto"
    """A local teacher is on the device, whole or in 4 bits, or is streamed from host memory or from disk. `auto` is the
    first of these that fits."""
    updates_per_batch: Count = 1
    """How many times a step updates the weights on its batch of responses."""
    sampler: Literal["local", "vllm"] = "local"
    """What samples the responses and the answers to `eval.tasks`: the model in this process, or a vLLM server."""
    sampler_url: Name | None = None
    """The address of a vLLM server that is running already. Without it, snugfit starts one."""
    sampler_command: Name = "vllm"
    """The `vllm` program that snugfit starts, which may be in another environment."""
    sampler_args: Annotated[tuple[str, ...], BeforeValidator(as_words)] = ()
    """More arguments for `vllm serve`, such as --enforce-eager. They take precedence over snugfit's own."""
    sampler_cards: Auto | Natural = "auto"
    """How many cards the server has to itself; with 0 it shares the first. `auto` is 1 if `hardware.count` leaves a
    card free, and otherwise 0."""
    sample_ahead: bool = False
    """Whether the server samples the next batch during training, so that each batch is one step stale."""

    @property
    def record(self) -> ObjectiveRecord:
        return OBJECTIVES[self.name]

    @property
    def samples(self) -> bool:
        """Whether the model generates responses during training."""
        return "sampler" in self.record.needs

    @property
    def is_rewarded(self) -> bool:
        return "reward" in self.record.needs

    @property
    def selects_prompts(self) -> bool:
        return self.select_prompts and "select_prompts" in self.record.keys

    @property
    def rows_are_prompts(self) -> bool:
        return self.record.rows == "prompts"

    @property
    def starts_server(self) -> bool:
        return self.sampler == "vllm" and not self.sampler_url

    @property
    def local_teacher(self) -> str | None:
        """The name of the teacher, if it is another model that this process loads."""
        return None if self.teacher_url else self.teacher

    @property
    def rewards(self) -> tuple[str, ...]:
        return (self.reward,) if isinstance(self.reward, str) else self.reward

    @property
    def reward_functions(self) -> list[str]:
        """The locations of the rewards that are the user's own functions."""
        return [reward for reward in self.rewards if reward != "tests"]

    @property
    def has_shell(self) -> bool:
        return "bash" in self.tools

    @property
    def rows_are_tasks(self) -> bool:
        return self.is_rewarded and "tests" in self.rewards

    @model_validator(mode="after")
    def _has_its_own_keys(self) -> Self:
        """Refuse the keys of other objectives, fill in this objective's defaults, and check the values."""
        for key in sorted(self.model_fields_set - self.record.keys):
            owners = " or ".join(name for name, record in OBJECTIVES.items() if key in record.keys)
            raise ValueError(f"`objective.{key}` does not apply to {self.name}. Leave it out, or name {owners}")
        defaults = self.record.defaults_given(self)
        for key in defaults.keys() - self.model_fields_set:
            self.__dict__[key] = defaults[key]
        if (weights := len(self.reward_weights)) not in (0, len(self.rewards)):
            raise ValueError(f"`reward` lists {len(self.rewards)} and `reward_weights` {weights}. Give each a weight")
        if problem := self.record.why_invalid(self):
            raise ValueError(problem)
        return self

    @model_serializer(mode="wrap")
    def _only_its_own_keys(self, dump: Callable[[Self], dict[str, Any]]) -> dict[str, Any]:
        """Leave out the keys of other objectives, which would be refused when the recipe is read again."""
        return {key: value for key, value in dump(self).items() if key in self.record.keys}


class Train(Section):
    epochs: Positive = 1
    """Passes over the training rows; a fraction is fine."""
    steps: Count | None = None
    """Optimizer steps; replaces `train.epochs`."""
    tokens: Count | None = None
    """Stop after this many tokens; replaces `train.epochs`."""
    batch_size: Count = 16
    """Rows in one optimizer step, over all devices: prompts when sampling, and pairs for dpo."""
    learning_rate: Literal["auto", "search"] | NonNegative = "auto"
    """The peak learning rate. For sft, `auto` is 3e-4 with an adapter on a model of width 4,096, more on a narrower
    one, and 2e-5 for full tuning. `search` tries several rates and goes on with the best, for sft and dpo."""
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    """How the learning rate falls after the warm-up."""
    warmup: NonNegative = 0.03
    """The length of the warm-up: a share of the run if below 1, and otherwise a number of steps."""
    weight_decay: NonNegative = 0.0
    """AdamW's decay, on matrices but not on biases and norms."""
    max_grad_norm: NonNegative = 1.0
    """The gradient is clipped to this norm; 0 switches clipping off."""
    optimizer: Annotated[str, BeforeValidator(OneOf(OPTIMIZERS))] = "adamw"
    """The optimizer, with betas 0.9 and 0.999 and eps 1e-8."""
    precision: Literal["auto", "bf16", "fp16", "fp32", "bf16-pure"] = "auto"
    """The number type of matmuls; `auto` is the fastest here, and `bf16-pure` is full tuning without fp32 weights."""
    int8: Literal["auto", "all", "backward", "none"] = "auto"
    """Which passes multiply by an adapter's frozen base in 8 bits. `auto` takes what is faster and close on this device
    and model, and is `none` if `train.precision` is set to fp32."""
    shuffle: bool = True
    """Whether each epoch takes the rows in a new seeded order, or in the file's."""
    eval_every: Auto | Count = "auto"
    """Steps between validations; `auto` keeps validation to about a tenth of the work."""
    patience: Count | None = None
    """Stop after this many validations in a row without a gain."""
    result: Literal["auto", "best", "last"] = "auto"
    """Which weights become the run's result: those that validated best, or the last. `auto` takes the best if they
    are better than the last beyond noise, or if `train.patience` is set."""
    save_every: Auto | Count = "auto"
    """Steps between checkpoints; `auto` is every ten minutes."""
    keep_checkpoints: Count = 2
    """How many of the newest checkpoints are kept."""
    time_limit: Duration | None = None
    """Save and stop after this long, such as 11h."""

    @model_validator(mode="after")
    def _has_one_length(self) -> Self:
        if self.steps and self.tokens:
            raise ValueError("`steps` and `tokens` both set the run's length. Keep one of them")
        if self.warmup > 1 and self.warmup % 1:
            raise ValueError(f"`warmup` is {self.warmup}. Give a share below 1 or a whole number of steps")
        return self


class Hardware(Section):
    gpu: Annotated[Name, Field(coerce_numbers_to_str=True)] = "auto"
    """The device: `auto` for this machine's best, `cpu`, or a card's name such as t4 or a100-80."""
    count: Auto | Count = "auto"
    """The number of devices."""
    memory: Auto | Size = "auto"
    """The most memory to use on each device, such as 15GB. On a CPU it limits the process's resident memory."""
    reserved: Size = 0
    """Memory that something else holds on the same card, such as 28GB."""
    price: NonNegative | None = None
    """The price of one device for one hour, in dollars."""
    host_memory: Auto | Size = "auto"
    """The machine's main memory (RAM); `auto` is what this machine has free, and is not checked for a named card."""
    tflops: Positive | None = None
    """For a card that snugfit does not know: its dense 16-bit TFLOP/s, from the data sheet."""
    bandwidth: Positive | None = None
    """For a card that snugfit does not know: its memory bandwidth in GB/s."""
    capability: Positive | None = None
    """For a card that snugfit does not know: its CUDA compute capability, such as 8.6."""


class Fit(Section):
    micro_batch_tokens: Auto | Count = "auto"
    """The most tokens computed in one pass. A longer row gets a pass of its own."""
    recompute_layers: Literal["auto", "all", "none"] | Natural = "auto"
    """How many layers use gradient checkpointing: they drop their activations, and recompute them when needed."""
    recompute_span: Auto | Count = "auto"
    """How many consecutive recomputed layers share one saved input. Above 1, it costs nearly another forward pass."""
    offload: Auto | bool = "auto"
    """Whether the saved inputs of recomputed layers are kept in host memory until the backward pass."""
    offload_optimizer: bool = False
    """Whether a sharded run keeps its weights, gradients and optimizer state in host memory."""
    stream_layers: Literal["auto", "all", "none"] | Natural = "auto"
    """How many layers keep their frozen weights in host memory or on disk, and copy them to the device for each use."""
    sharding: Literal["auto", "replicate", "shard"] = "auto"
    """Whether each device holds the whole model or a part of it."""
    share_prefixes: bool = True
    """Whether a prefix that several rows have in common is computed once."""
    keep_prefix: bool = True
    """Whether a long shared prefix may be computed once a step instead of once a pass, if memory allows."""
    keep_attention: bool = True
    """Whether attention's output may be kept for the backward pass instead of being recomputed, if memory allows."""
    sampling_batch: Auto | Count = "auto"
    """The most responses that one device samples at once."""
    gather_to_sample: Auto | bool = "auto"
    """Whether each device of a sharded run holds the whole model while it samples, or fetches it for every token."""
    compile: Auto | bool = "auto"
    """Whether `torch.compile` fuses the norms, RoPE, gates and loss. `auto` does so on a CUDA card, if it can."""
    plain_kernels: Annotated[
        tuple[
            Literal[
                "int8", "attention", "experts", "recurrence", "layers", "packing", "head", "sdpa", "copies", "graphs"
            ],
            ...,
        ],
        BeforeValidator(as_names),
    ] = ()
    """Fast kernels to replace with their plain twins. Any that fails the comparison before a run is replaced too."""


class Eval(Section):
    tasks: Names = ()
    """Task files that are scored, by running the code, before and after training."""
    every: Count | None = None
    """Steps between scorings during training."""
    limit: Count | None = None
    """Score only this many tasks of each file."""
    max_new_tokens: Auto | Count = "auto"
    """The most tokens in an answer. `auto` is 512, but lets an answer that is still reasoning or writing its code go
    on, up to 16,384."""


class Push(Section):
    repo: Name | None = None
    """A Hugging Face Hub repository that receives the result when the run finishes."""
    private: bool = True
    """Whether a new repository is private."""


class Log(Section):
    to: Annotated[tuple[Literal["tensorboard", "wandb"], ...], BeforeValidator(as_list)] = ()
    """Trackers that receive the metrics."""
    project: str | None = None
    """The tracker's project."""
    entity: str | None = None
    """The tracker's user or team."""
    run_name: str | None = None
    """The run's name in the tracker."""


class Recipe(Section):
    model: Name
    """A hub id or a folder."""
    output: Name
    """The run folder. The default is runs/NAME, named after the recipe file, or else after the model."""
    seed: Annotated[int, Field(ge=0, lt=2**63), Numeric] = 42
    """Decides the split, the order of the rows, the adapter's initial weights, dropout and sampling."""
    trust_remote_code: bool = False
    """Whether Python code that comes with the model, or that a task names as its `check`, may run on this machine."""
    sandbox: Annotated[str, BeforeValidator(_check_sandbox)] = "auto"
    """`auto` isolates generated code, and refuses to run it where that is impossible. `none` runs it with your files
    and your network. `harbor:NAME` is like `auto`, and names the back end of Harbor's tasks, such as `harbor:modal` or
    `harbor:module:Class`. Their default is Docker."""
    chat_template: Name | None = None
    """A Jinja file that replaces the model's own template."""
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Variables for the chat template, such as `enable_thinking`. They hold in training, sampling and export."""
    model_overrides: dict[str, Any] = Field(default_factory=dict)
    """Changes to the model's config, such as RoPE scaling."""
    data: Data = Data()
    tuning: Tuning = Tuning()
    objective: ObjectiveKeys = ObjectiveKeys()
    train: Train = Train()
    hardware: Hardware = Hardware()
    fit: Fit = Fit()
    eval: Eval = Eval()
    push: Push = Push()
    log: Log = Log()

    @model_validator(mode="after")
    def _suits_its_objective(self) -> Self:
        objective, data = self.objective, self.data
        unusable = {
            "train.tokens": objective.samples and self.train.tokens,
            "data.overlong=truncate": objective.rows_are_prompts and data.overlong == "truncate",
            "data.completion": objective.rows_are_prompts and data.completion,
            "data.max_completion_length": objective.rows_are_prompts and data.max_completion_length,
            "fit.sampling_batch": not objective.samples and self.fit.sampling_batch != "auto",
        }
        for key in filter(unusable.get, unusable):
            remedy = "Set objective.max_new_tokens instead" if key.endswith("length") else "Leave it out"
            raise ValueError(f"`{key}` does not apply to objective.name={objective.name}. {remedy}")
        return self

    @property
    def tuning_method(self) -> Method:
        return method_named(self.tuning.method)

    def get(self, key: str) -> Any:
        """Return the value of a key, which is named by its dotted path, such as `train.epochs`."""
        return attrgetter(key)(self)

    def replace(self, changes: dict[str, Any]) -> "Recipe":
        """Return a validated copy in which the keys in `changes`, named by their dotted paths, have new values."""
        tree = self.model_dump(exclude_unset=True)
        for key, value in changes.items():
            section, _, name = key.rpartition(".")
            (tree.setdefault(section, {}) if section else tree)[name] = value
        return Recipe.model_validate(tree)


SECTIONS: dict[str, type[Section]] = {
    name: type(field.default) for name, field in Recipe.model_fields.items() if isinstance(field.default, Section)
}
KEYS = {name: field for name, field in Recipe.model_fields.items() if name not in SECTIONS} | {
    f"{section}.{name}": field for section, kind in SECTIONS.items() for name, field in kind.model_fields.items()
}
