"""The checks and the planning that come before a run, so that a mistake is found before any weights are downloaded."""

import gc
import importlib.util
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path

from transformers import PreTrainedConfig

from snugfit.console import note, warn
from snugfit.data.preparing import Prepared, prepare_settled
from snugfit.data.sample import Sample
from snugfit.errors import DoesNotFitError, InputError
from snugfit.evaluating.during_training import check_can_grade
from snugfit.files.python_functions import MOVE_TO_A_FILE, given_functions, shown_name, store_function
from snugfit.model.devices import accelerator
from snugfit.model.loading import load_config
from snugfit.model.torch_compile import should_compile, why_cannot_compile
from snugfit.objectives.objective import objective_class
from snugfit.planning.cards import find_card
from snugfit.planning.fitting import precision_for
from snugfit.planning.hardware import hardware_of, present_target
from snugfit.planning.meta_model import MetaModel
from snugfit.planning.model_checks import check_with_model
from snugfit.planning.planner import plan_run
from snugfit.planning.plans import Plan
from snugfit.planning.server_model import longest_sequence
from snugfit.planning.tracing import Tracer
from snugfit.planning.wording import describe, refusal
from snugfit.planning.workload import Rows, Workload
from snugfit.recipe import Recipe
from snugfit.recipe.methods import and_leaner, method_named
from snugfit.recipe.optimizers import OPTIMIZERS
from snugfit.recipe.schema import Hardware
from snugfit.reporting.trackers import check_trackers
from snugfit.runs import RunFolder
from snugfit.sampling.rollouts import scene_of
from snugfit.sampling.speakers import check_tools
from snugfit.step.comparing import KEYS_TO_SWITCH_OFF, kernels_to_replace
from snugfit.step.ranks import Ranks, launched_count
from snugfit.step.settings import Settings
from snugfit.tasks.environments.environment import EnvironmentEndedError
from snugfit.tasks.environments.toolbox import Toolbox
from snugfit.tasks.rewards import RewardFunction
from snugfit.tasks.sandbox import Sandbox
from snugfit.tasks.trust import Trust
from snugfit.training.active_run import SAMPLERS
from snugfit.training.resuming import advice_on_missed_fixes
from snugfit.training.trial import Trial


def hardware_here(recipe: Recipe) -> Hardware:
    """Return the recipe's `hardware` section, adjusted for training on the local machine.

    If `hardware.gpu` names a card, the machine needs a GPU of the same kind (CUDA or Apple), but not that very card. A
    `hardware.count` of `auto` then means one device, unless several processes have been launched already.
    """
    hardware = hardware_of(recipe)
    if hardware.gpu.lower() not in ("auto", "cpu"):
        wanted = named.device.kind if (named := find_card(hardware.gpu)) else "cuda"
        if accelerator()[0] != wanted:
            missing = "CUDA card" if wanted == "cuda" else "Apple GPU"
            raise InputError(
                f"hardware.gpu is {hardware.gpu}, and torch finds no {missing} here. To train on this machine all "
                "the same, pass hardware.gpu=auto; to plan for that card, use `snugfit plan`."
            )
        if hardware.count == "auto" and launched_count() == 1:
            hardware = hardware.model_copy(update={"count": 1})
    return hardware


def pickle_given_functions(recipe: Recipe, processes: int) -> None:
    """Pickle the rewards and tools that were given as callables, as they are now.

    One that cannot be pickled is refused if another process has to call it. Otherwise there is a warning.
    """
    objective = recipe.objective
    for location in filter(given_functions.__contains__, [*objective.reward_functions, *objective.tools]):
        if reason := store_function(location):
            problem = f"{shown_name(location)} cannot be copied to another process ({reason})"
            if processes > 1 or objective.function_timeout:
                need = f"a run in {processes} processes" if processes > 1 else "objective.function_timeout"
                raise InputError(f"{problem}, which {need} needs. {MOVE_TO_A_FILE}")
            warn(f"{problem}. This run can be resumed only from Python, by passing it again, and cannot be launched.")


def inspect(recipe: Recipe) -> tuple[Recipe, PreTrainedConfig, Prepared]:
    """Check a recipe against its model, and tokenize its data. Return the recipe, the model's config and the data.

    The recipe must have been through `preparing.settled`.
    """
    check_can_grade(recipe)
    config = load_config(recipe.model, recipe.model_overrides, recipe.trust_remote_code)
    recipe = check_with_model(recipe, config)
    OPTIMIZERS[recipe.train.optimizer].check()
    SAMPLERS[recipe.objective.sampler].check(recipe)
    check_trackers(recipe)
    if recipe.push.repo:
        from snugfit.exporting.pushing import check_can_push

        check_can_push(recipe.push.repo, private=recipe.push.private)
    try:
        data = prepare_settled(recipe)
    except InputError as error:  # The run may have begun on rows that a later fix refuses.
        if not (advice := advice_on_missed_fixes(RunFolder(Path(recipe.output)))):
            raise
        raise InputError(f"{error}\n{advice}") from None
    loaded = data.manifest["counts"]["loaded"]
    trained = f"{len(data.train):,} rows for training"
    if recipe.data.weights or recipe.data.replay:
        trained += " (with any that are repeated or replayed)"
    note(f"Data: {trained} and {len(data.validation):,} for validation, of {loaded:,}.")
    _check_against_model(recipe, config.get_text_config(), data)
    _check_objective(recipe, config, data)
    return recipe, config, data


def _check_objective(recipe: Recipe, config: PreTrainedConfig, data: Prepared) -> None:
    objective = recipe.objective
    if (recipe.train.patience or recipe.train.result == "best") and not len(data.validation):
        key = "train.patience" if recipe.train.patience else "train.result=best"
        raise InputError(
            f"{key} needs validation rows, and there are none. Set data.split=[0.9,0.1,0] or data.validation."
        )
    for location in objective.reward_functions:
        RewardFunction(location).arguments("", "", data.train.question(0))
    if objective.tools:
        _check_environment(recipe, data)
    objective_class(objective).check(recipe, data.renderer, longest_sequence(recipe, data.longest_sample, config))


def _check_environment(recipe: Recipe, data: Prepared) -> None:
    """Start the environment of the first row. If that fails, every episode of the run would probably be left out."""
    toolbox, sandbox = Toolbox(recipe.objective.tools), Sandbox(Trust.of(recipe))
    check_tools(toolbox.schemas, data.renderer)
    with closing(toolbox.open(scene_of(data.train.question(0), sandbox, recipe.objective.function_timeout))) as first:
        try:
            first.start()
        except EnvironmentEndedError as error:
            raise InputError(f"The environment of the first training row cannot start. {error}") from None


def _check_against_model(recipe: Recipe, config: PreTrainedConfig, data: Prepared) -> None:
    longest = data.longest_sample
    positions = getattr(config, "n_positions", None)
    if positions and longest > positions:
        raise InputError(
            f"A row has {longest:,} tokens, and the model {positions:,} positions. Set data.max_length={positions}."
        )
    if len(data.renderer.tokenizer) > config.vocab_size:
        for row in (*data.train, *data.validation):
            if (largest := max(int(sample.input_ids.max()) for sample in row)) >= config.vocab_size:
                raise InputError(
                    f"The data has token {largest}, and the model only {config.vocab_size:,} embeddings. "
                    f"Check that the tokenizer in {recipe.model} belongs to the model."
                )


def make_plan(
    recipe: Recipe,
    config: PreTrainedConfig,
    data: Prepared,
    ranks: Ranks,
    earlier: Settings | None,
    is_new: bool = True,
) -> tuple[Plan, Sequence[Sample]]:
    """Plan the run for this machine, with the trial that a run which `is_new` begins with.

    Return the plan, and the samples of the step that needs the most memory. If the run does not fit, this raises
    `DoesNotFitError`. `earlier` holds the settings that a resumed run used before.
    """
    if ranks.device.is_accelerator:  # This also loads the kernels, so the plan sees the memory that they take.
        recipe = _with_trusted_kernels(recipe, config, ranks)
    target = present_target(hardware_here(recipe), ranks.device)
    target = replace(target, available=round(-ranks.largest(-target.available)[0]))  # The fullest device counts.

    def decide() -> tuple[Plan, Sequence[Sample]]:
        named = find_card(recipe.hardware.gpu, target.card.shared_gib)
        if named and named.name != target.card.name:
            warn(f"hardware.gpu is {named.name}, but this machine has {target.card.name}, which the plan is for.")
        workload = Workload(recipe, Rows.of(data.train), Rows.of(data.validation), int(data.test.lengths.sum()))
        tracer = Tracer(MetaModel(config, recipe), target.device)
        trial = Trial(
            config,
            data.train.without_replay(),
            ranks.device,
            lambda tried: plan_run(tried, tracer, workload, target, earlier),
        )
        plan = trial.earned_plan(recipe, is_new)
        if not plan.fits:
            note(f"{describe(plan)}\n")
            raise DoesNotFitError(refusal(plan), asdict(plan))
        return plan, workload.heaviest_step(plan.run_settings())

    return ranks.on_leader(decide)


def _with_trusted_kernels(recipe: Recipe, config: PreTrainedConfig, ranks: Ranks) -> Recipe:
    """Test the fast kernels against their plain versions, and return the recipe with any that fail turned off.

    The test runs on each of the run's devices.
    """
    fit, methods = recipe.fit, [recipe.tuning.method]
    if methods == ["auto"]:  # The plan has not chosen yet.
        can_quantize = importlib.util.find_spec("bitsandbytes")
        methods = [name for name in and_leaner("auto") if can_quantize or not method_named(name).is_quantized]
    precision = precision_for(recipe, ranks.device)

    def compare(_: Sequence[int]) -> list[tuple[str, ...]]:
        compiles = should_compile(fit.compile, config, fit.plain_kernels, ranks.device, precision)
        if compiles and (reason := why_cannot_compile(ranks.device)):
            warn(f"{reason} This run is slower without it. Fix that, or set fit.compile=false.")
            uncompiled = recipe.replace({"fit.compile": False})
            return [("compile", *kernels_to_replace(uncompiled, config, methods, precision, ranks.device))]
        return [kernels_to_replace(recipe, config, methods, precision, ranks.device)]

    replaced = {name for names in ranks.spread(compare, range(ranks.count)) for name in names}
    gc.collect()
    ranks.device.backend.empty_cache()
    changes = {"fit.plain_kernels": (*fit.plain_kernels, *sorted(replaced - KEYS_TO_SWITCH_OFF.keys()))}
    return recipe.replace(changes | {key: False for name in replaced for key in KEYS_TO_SWITCH_OFF.get(name, ())})


def check_shared_folder(run: RunFolder, ranks: Ranks) -> None:
    if ranks.largest(not run.exists())[0]:
        raise InputError(f"Not every machine of the run can see {run.path}. Put `output` on a drive that they share.")
