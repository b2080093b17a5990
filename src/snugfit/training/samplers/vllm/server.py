"""The vLLM server that a run samples from: starting it, sending it the weights, and sharing a card with it."""

import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path

from snugfit.console import note, warn
from snugfit.data.preparing import Prepared
from snugfit.errors import InputError, SnugfitError
from snugfit.evaluating.during_training import task_prompts
from snugfit.exporting.tuned_folder import write_tuned_model
from snugfit.files.writing import follow_umask, remove_folder
from snugfit.model.adapters import expert_rank_of
from snugfit.model.dimensions import context_length
from snugfit.planning.plans import ServerPlan
from snugfit.planning.server_model import longest_sequence
from snugfit.recipe import Recipe
from snugfit.runs import ModelSource
from snugfit.sampling.connection import RefusedError, ServerLostError
from snugfit.sampling.sampler import ids_of
from snugfit.sampling.vllm_client import SERVER_SETUP, ServedWeights, VllmClient, VllmSampler
from snugfit.tasks.answer_limit import reserved_tokens
from snugfit.training.guarding import InterruptedStepError, PassGuard
from snugfit.training.samplers.vllm.options import server_arguments, server_variables
from snugfit.training.samplers.vllm.process import StartError, running_server
from snugfit.training.samplers.vllm.proof import PROBE_TOKENS, PROMPT_TOKENS, ServerProof

SERVER_LOG = "vllm.log"


class RunServer:
    """A run's vLLM server. Only the run's first process uses it.

    `plan` describes the server to start, and is None if the recipe names one that is running already.
    """

    _client: VllmClient

    def __init__(self, recipe: Recipe, data: Prepared, guard: PassGuard, plan: ServerPlan | None) -> None:
        self._recipe, self._data, self._guard, self._plan = recipe, data, guard, plan
        self._learner, self._config = guard.learner, guard.learner.policy.core.config
        self.sampler = VllmSampler(data.renderer, context_length(self._config))
        self._prompt = data.train[0][0].input_ids[:PROMPT_TOKENS].tolist()
        self.proof = ServerProof(self._learner, self._prompt, recipe.objective.temperature)
        self._shares_card = bool(plan and plan.card_bytes and not plan.cards)
        self._is_asleep = self._is_closed = False
        self._sent: tuple[int, bool] | None = None  # the update that the server has, and whether it is the teacher's
        self._adapter: str | None = None

    @contextmanager
    def running(self) -> Iterator[None]:
        """Start the server or connect to it, and prove that it works. One that was started ends with the context."""
        needed = self._needed_length()
        self._is_asleep = self._is_closed = False  # It may have run before, with other weights.
        self._sent = self._adapter = None
        with ExitStack() as held:
            held.callback(lambda: remove_folder(self._scratch))
            url = self._recipe.objective.sampler_url or self._start(held, needed)
            self._client = VllmClient(url)
            self._client.while_waiting = self._stop_waiting_if_asked
            held.callback(self._close)
            base = self._client.wait_for(self._client.models)[0]
            self._base_name, length = base["id"], base.get("max_model_len") or needed
            if length < needed:
                raise InputError(
                    f"{url} takes {length:,} tokens, and a prompt with its response may have {needed:,}. "
                    f"Start it with --max-model-len {needed}, or lower max_new_tokens or data.max_length."
                )
            self.sampler.connect(self._client, length)
            with self.awake(of_teacher=self._recipe.objective.generate_from_teacher):
                pass
            yield

    @contextmanager
    def awake(self, of_teacher: bool = False) -> Iterator[None]:
        """Wake the server, and send it the current weights, for sampling within this context.

        With `of_teacher`, it gets the weights of the self-distillation teacher instead. A server that shares the
        trainer's card is put to sleep again afterwards.
        """
        if self._shares_card:
            self._guard.cap.release()
        if self._is_asleep:
            self._client.post("/wake_up")
            self._is_asleep = False
        if self._sent != (version := (self._learner.updates, of_teacher)):
            with self._learner.objective.sampling_weights() if of_teacher else nullcontext():
                self.sampler.weights = self._send_weights()
                self.proof.check(self._client, self.sampler.weights)
            self._sent = version
        yield
        if self._shares_card:
            self._client.post("/sleep?level=1")  # Its weights move to host memory, and its cache is freed.
            self._is_asleep = True

    def _stop_waiting_if_asked(self) -> None:
        if self._is_closed:
            raise InterruptedStepError("The run has ended")
        self._guard.interrupt_if_asked()

    @property
    def _scratch(self) -> Path:
        return self._guard.journal.folder.path.absolute() / ".sampler"

    def _needed_length(self) -> int:
        recipe, renderer = self._recipe, self._data.renderer
        lengths = [len(self._prompt) + PROBE_TOKENS + 1]
        if recipe.objective.samples:
            lengths.append(longest_sequence(recipe, self._data.longest_sample, self._config))
        prompts = task_prompts(renderer, recipe)
        lengths += [len(ids_of(prompt, renderer)) + reserved_tokens(recipe.eval.max_new_tokens) for prompt in prompts]
        return min(max(lengths), self.sampler.context or max(lengths))

    def _start(self, held: ExitStack, length: int) -> str:
        assert self._plan
        plan, recipe, learner = self._plan, self._recipe, self._learner
        if length > plan.length:  # The cache must hold at least one sequence, besides the blocks that vLLM keeps.
            two = 2 * plan.cache_bytes * length // plan.length // (plan.sequences + 1)
            plan = replace(plan, length=length, cache_bytes=max(plan.cache_bytes, two))
        log = self._guard.journal.folder.path / SERVER_LOG

        def start(quantized: bool) -> str:
            arguments, variables = server_arguments(recipe, learner, plan, quantized), server_variables(learner, plan)
            command = recipe.objective.sampler_command
            return held.enter_context(running_server(command, arguments, variables, log, self._stop_waiting_if_asked))

        note(f"Starting vLLM, which may take some minutes. Its output goes to {log}.")
        self._guard.cap.release()
        if learner.settings.tuning_method.is_quantized:
            try:
                return start(quantized=True)
            except StartError as error:
                warn(f"{error} It is started again with the unquantized base. For 4 bits, it needs vllm-bnb-plugin.")
        return start(quantized=False)

    def _send_weights(self) -> ServedWeights:
        """Write the trained weights to a new folder, and have the server load them from there."""
        # vLLM caches by an adapter's name and path, so neither is used twice, even by a run that resumes.
        name = f"snugfit-{uuid.uuid4().hex}"
        policy, folder, recipe = self._learner.policy, self._scratch / name, self._recipe
        remove_folder(self._scratch)
        folder.mkdir(parents=True)
        if not self._learner.settings.tuning_method.has_adapter:
            source = ModelSource(
                recipe.model, recipe.model, overrides=recipe.model_overrides, trust_remote_code=recipe.trust_remote_code
            )
            dtype = policy.precision.compute  # The server computes in this type, which may be half as much to write.
            tensors = {
                key: one.to("cpu", dtype) for key, one in policy.model.state_dict().items() if one.is_floating_point()
            }
            write_tuned_model(folder, source, tensors, dtype)
            self._load(folder, "/collective_rpc", method="reload_weights", kwargs={"weights_path": str(folder)})
            return ServedWeights(self._base_name, salt=name)
        policy.model.save_pretrained(folder, save_embedding_layers=False)
        layout = {"is_3d_lora_weight": bool(expert_rank_of(policy.model))}
        self._load(folder, "/v1/load_lora_adapter", lora_name=name, lora_path=str(folder), load_inplace=True, **layout)
        self._unload_adapter()
        self._adapter = name
        return ServedWeights(name)

    def _load(self, folder: Path, path: str, **body: object) -> None:
        follow_umask(folder)
        try:
            self._client.post(path, **body)
        except (RefusedError, ServerLostError) as error:
            if not self._client.is_ready():
                raise
            remedy = SERVER_SETUP if self._recipe.objective.sampler_url else "Use objective.sampler=local."
            raise InputError(f"{self._client.url} did not take the weights ({error.problem}). {remedy}") from None

    def _unload_adapter(self) -> None:
        if self._adapter:
            with suppress(RefusedError):  # A server that was restarted no longer has it.
                self._client.post("/v1/unload_lora_adapter", lora_name=self._adapter)

    def _close(self) -> None:
        self._is_closed = True
        if self._adapter and self._recipe.objective.sampler_url and self._client.is_ready():
            self._client.while_waiting = lambda: None
            with suppress(SnugfitError):
                self._unload_adapter()
