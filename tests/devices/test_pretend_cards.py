"""Every kind of run takes the branches of a T4, an Ampere card, an H100 and a Mac, and learns what a CPU does."""

import json
import re
from pathlib import Path

import pytest
import torch
from oracle import gap
from runs import flat, job, losses, record, some_rows, steps, train, weights
from tiny import save_tiny_model, tiny_tokenizer
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import snugfit

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("unplanned")]
PRECISIONS = {"t4": "fp16", "rtx3090": "bf16", "h100": "bf16", "mac": "bf16"}
every_card = pytest.mark.parametrize("card", ["t4", "rtx3090", "h100", "mac"])
USUAL = "train.steps=2 data.split=[0.75,0.25,0] train.eval_every=9 fit.recompute_layers=1"
SAMPLING = "objective.max_new_tokens=4 objective.group_size=2"
REWARDED = f"{SAMPLING} objective.reward=reward.py:length"
PAIRS = [{"prompt": f"task {n}", "chosen": f"return {n}", "rejected": f"print({n})"} for n in range(8)]
PROMPTS = [{"prompt": "add " * (n % 3) + f"task {n}"} for n in range(8)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"), dtype=torch.bfloat16, initializer_range=0.1)


@pytest.fixture(scope="module")
def stored_in_4_bits(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("4-bit")
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16)
    AutoModelForCausalLM.from_pretrained(model, quantization_config=config, device_map="cpu").save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def words(card, model, keys="", **options):
    Path("reward.py").write_text("def length(completion):\n    return len(completion) / 99, 'Write more.'\n")
    on_the_card = f"hardware.gpu=auto train.precision={PRECISIONS[card]}"
    return "train", *job(model, *f"{USUAL} {on_the_card} {keys}".split(), **options)


def assert_learns_as_a_cpu(model, keys):
    train(model, *f"{USUAL} {keys}".split(), output="on-cpu")
    assert losses() == pytest.approx(losses("on-cpu"), rel=0.01)
    norms = [[step["grad_norm"] for step in steps(run)] for run in ("run", "on-cpu")]
    assert norms[0] == pytest.approx(norms[1], rel=0.05)


@every_card
@pytest.mark.parametrize(
    "keys",
    [
        "tuning.method=lora",
        "tuning.method=qlora train.optimizer=adamw_8bit",
        "tuning.method=full",
        "objective.name=dpo",
    ],
)
def test_learning_from_given_answers(card, keys, model, on_card):
    offload = f"fit.offload={card != 'mac'}"
    outcome = on_card(card, *words(card, model, f"{keys} {offload}", rows=PAIRS if "dpo" in keys else some_rows(8)))
    assert outcome.code == 0
    assert ("varlen" in outcome.used, "second-stream" in outcome.used) == (card in ("rtx3090", "h100"), card != "mac")
    assert_learns_as_a_cpu(model, keys)


@every_card
@pytest.mark.parametrize(
    "keys",
    [
        f"objective.name=grpo objective.beta=0.1 {REWARDED}",
        f"objective.name=sdpo {REWARDED}",
        f"objective.name=sdft {SAMPLING}",
    ],
    ids=["grpo", "sdpo", "sdft"],
)
def test_learning_from_sampled_answers(card, keys, model, on_card):
    outcome = on_card(card, *words(card, model, keys, rows=some_rows(8) if "sdft" in keys else PROMPTS))
    assert outcome.code == 0 and "sdpa" in outcome.used
    assert ("graph" in outcome.used) == (card != "mac") and "slower way" not in outcome.text
    assert all(step["grad_norm"] > 0 and step["rollout_probs_diff_mean"] < 2e-4 for step in steps())


@every_card
def test_a_run_resumes_and_its_export_is_verified(card, model, on_card):
    keys = "tuning.method=qlora tuning.dropout=0.2"
    assert on_card(card, *words(card, model, keys, output="unbroken")).code == 0
    assert on_card(card, *words(card, model, f"{keys} train.time_limit=0.001s")).code == 4
    assert "Resuming from step 1" in on_card(card, *words(card, model, keys)).text
    assert torch.equal(flat(weights()), flat(weights("unbroken")))
    exported = on_card(card, "export", "run", "--format", "merged", "--out", "merged", "--json")
    verification = json.loads(next(line for line in exported.text.splitlines() if line.startswith("{")))["verification"]
    assert exported.code == 0 and not verification["unchecked"]
    # The gap is that of quantizing, which is large in a random model.
    on_cpu = snugfit.export("run", out="merged-on-cpu").verification
    assert verification["logit_gap"] == pytest.approx(on_cpu.logit_gap, rel=0.1)


@every_card
@pytest.mark.parametrize("family", ["qwen3_5_moe", "gpt_oss", "gemma4-moe"])
def test_current_families_learn_with_4_bit_experts(card, family, on_card):
    model, keys = save_tiny_model(Path("model").absolute(), family, initializer_range=0.1), "tuning.method=qlora"
    outcome = on_card(card, *words(card, model, f"{keys} fit.recompute_layers=2", rows=some_rows(8)))
    assert outcome.code == 0 and ("grouped" in outcome.used) == (card == "h100")
    assert ("add_matmul" in outcome.used, "groups" in outcome.used) == (card == "rtx3090", card in ("t4", "mac"))
    train(model, *f"{USUAL} {keys}".split(), output="on-cpu")
    assert losses() == pytest.approx(losses("on-cpu"), rel=0.02)


@pytest.mark.parametrize(
    ("card", "family", "keys"),
    [("rtx3090", "qwen3_moe", ""), ("rtx3090", "gpt_oss", ""), ("h100", "qwen3_moe", "train.precision=fp16")],
)
def test_triton_gives_the_gradient_of_the_experts_themselves(card, family, keys, on_card):
    model = save_tiny_model(Path("model").absolute(), family, initializer_range=0.1)
    outcome = on_card(card, *words(card, model, f"tuning.method=full {keys}"))
    assert outcome.code == 0 and {"add_matmul", "group_gradients"} <= outcome.used and "groups" not in outcome.used
    assert_learns_as_a_cpu(model, "tuning.method=full")


WRONG_TRITON = "import plain_matmuls; plain_matmuls.add_matmul = lambda total, *_: total.fill_(1)"
TRITON_CANNOT_LAUNCH = "import plain_matmuls; plain_matmuls.add_matmul = None"
WIDE = {"intermediate_size": 128, "moe_intermediate_size": 64, "initializer_range": 0.05}


@pytest.mark.parametrize("card", ["t4", "rtx3090"])
@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("qwen3_moe", "train.int8=all fit.stream_layers=2"),
        ("qwen3", "train.int8=all tuning.method=qlora"),
        ("gemma3_text", "train.int8=backward"),
    ],
)
def test_learning_in_int8(card, family, keys, on_card):
    every_expert = {"num_experts_per_tok": 4} if family == "qwen3_moe" else {}
    model = save_tiny_model(Path("model").absolute(), family, **WIDE | every_expert)
    outcome = on_card(card, *words(card, model, keys), planned=True)
    assert outcome.code == 0 and record()["fit"]["plain_kernels"] == []
    assert ("int_mm" if card == "t4" else "add_matmul") in outcome.used
    assert_learns_as_a_cpu(model, f"{keys} train.int8=none")


@pytest.mark.parametrize("card", ["t4", "rtx3090"])
def test_an_int8_base_is_sampled_with_graphs_and_the_trainer_agrees(card, on_card):
    model = save_tiny_model(Path("model").absolute(), "qwen3", **WIDE)
    outcome = on_card(card, *words(card, model, f"objective.name=grpo {REWARDED} train.int8=all", rows=PROMPTS))
    assert outcome.code == 0 and "graph" in outcome.used and "slower way" not in outcome.text
    assert all(step["grad_norm"] > 0 and step["rollout_probs_diff_mean"] < 2e-4 for step in steps())


def test_int8_does_without_triton_where_that_is_wrong(on_card):
    model = save_tiny_model(Path("model").absolute(), "qwen3", **WIDE)
    given = words("rtx3090", model, f"objective.name=grpo {REWARDED} train.int8=all", rows=PROMPTS)
    outcome = on_card("rtx3090", *given, setup=WRONG_TRITON, planned=True)
    assert outcome.code == 0 and "int_mm" in outcome.used and record()["fit"]["plain_kernels"] == ["int8"]
    assert "slower way" not in outcome.text and all(step["rollout_probs_diff_mean"] < 2e-4 for step in steps())


@pytest.mark.parametrize(("fault", "plain"), [(WRONG_TRITON, ["experts"]), (TRITON_CANNOT_LAUNCH, [])], ids=[0, 1])
def test_experts_run_in_a_loop_where_triton_fails(fault, plain, on_card):
    model = save_tiny_model(Path("model").absolute(), "qwen3_moe", initializer_range=0.1)
    outcome = on_card("rtx3090", *words("rtx3090", model), setup=fault, planned=True)
    assert outcome.code == 0 and "groups" in outcome.used and record()["fit"]["plain_kernels"] == plain
    assert outcome.text.count("Triton cannot run a matmul") == (not plain)


@every_card
@pytest.mark.parametrize("family", ["qwen3", "qwen3_5"])
def test_a_prefix_and_attentions_output_are_kept(card, family, on_card):
    model = save_tiny_model(Path("model").absolute(), family, initializer_range=0.1)
    rows = [{"prompt": "#" * 600 + str(number), "completion": "?" * (40 + 9 * number)} for number in range(8)]
    keys = "fit.micro_batch_tokens=750 fit.recompute_layers=2"
    assert on_card(card, *words(card, model, keys, rows=rows)).code == 0
    train(model, *f"{USUAL} {keys} fit.keep_prefix=false fit.keep_attention=false".split(), rows=rows, output="on-cpu")
    assert steps()[0]["computed_tokens"] < 0.6 * steps("on-cpu")[0]["computed_tokens"]
    for key, tolerance in (("loss", 0.01), ("grad_norm", 0.05)):
        assert steps()[0][key] == pytest.approx(steps("on-cpu")[0][key], rel=tolerance)


STREAMED = "tuning.method=qlora fit.stream_layers=5 fit.recompute_layers=3"


@pytest.fixture(scope="module")
def deep_model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("deep"), num_hidden_layers=5, initializer_range=0.1)


@pytest.mark.parametrize(
    ("card", "keys"),
    [
        ("t4", "fit.offload=true"),
        ("rtx3090", "fit.offload=true fit.plain_kernels=copies"),
        ("mac", ""),
    ],
)
def test_streamed_layers_arrive_before_they_are_used(card, keys, deep_model, on_card):
    outcome = on_card(card, *words(card, deep_model, f"{STREAMED} {keys}"))
    assert outcome.code == 0 and ("second-stream" in outcome.used) == (card == "t4")
    assert_learns_as_a_cpu(deep_model, "tuning.method=qlora")


def test_a_model_larger_than_the_card_generates_the_same_text(deep_model, on_card):
    given = "generate", str(deep_model), "Add.", "--max-new-tokens", "6", "--temperature", "0", "--json"
    small = "import torch; torch.pretend.mem_get_info = lambda _: (300_000, 300_000)"
    roomy, short = on_card("t4", *given), on_card("t4", *given, setup=small)
    assert "5 of its 5 layers are streamed" in short.text and "streamed" not in roomy.text
    texts = [re.findall(r'"text": (".*?"),', outcome.text) for outcome in (roomy, short)]
    assert texts[0] == texts[1] != []


def test_an_adapter_from_an_int8_base_gets_that_base_again_where_16_bits_do_not_fit(on_card):
    model = save_tiny_model(Path("model").absolute(), intermediate_size=512, initializer_range=0.1)
    train(model, "train.int8=all", "train.steps=1")
    given = "generate", "run", "Add.", "--max-new-tokens", "3", "--temperature", "0", "--json"
    small = "import torch; torch.pretend.mem_get_info = lambda _: (450_000, 450_000)"
    roomy, short = on_card("t4", *given), on_card("t4", *given, setup=small)
    assert "kept in int8" in short.text and "streamed" not in short.text and "slower way" not in short.text
    assert "int_mm" in short.used - roomy.used
    texts = [re.findall(r'"text": (".*?"),', outcome.text) for outcome in (roomy, short)]
    assert texts[0] == texts[1] != []


NO_WAIT_FOR_THE_LAYER = """
from snugfit.model.offloading.weight_stream import WeightStream
WeightStream._use = lambda stream, index, _: stream._fetch(index)
"""
NO_WAIT_FOR_THE_CARD = "import pretend_streams; pretend_streams.Stream.wait_event = lambda *_: None"


@pytest.mark.parametrize(
    ("fault", "message"),
    [(NO_WAIT_FOR_THE_LAYER, "used before its copy is waited for"), (NO_WAIT_FOR_THE_CARD, "still uses its tensor")],
    ids=["layer", "card"],
)
def test_the_pretend_card_notices_a_missing_wait(fault, message, deep_model, on_card):
    outcome = on_card("t4", *words("t4", deep_model, STREAMED), setup=fault)
    assert outcome.code == 1 and message in outcome.text


# Each fault that was found by reading, with the code that puts it back and what the pretend card then says.
STORED_TYPE_IS_KEPT = "from snugfit.model import loading; loading.prepare_4bit_model = lambda *_: None"
GROUPED_KEYS_ARE_PASSED = """
from snugfit.model.attention import dispatch
from snugfit.sampling.decoding import caches
dispatch.batched_attention = caches.batched_attention = dispatch.sdpa_attention_forward
"""
TORCHS_RANDOM_STATES = """
import contextlib, torch
from snugfit.model.attention import blocks
def same_draws(place):
    torch.utils.checkpoint.get_device_states(torch.empty(1, device=place))
    return contextlib.nullcontext()
blocks.SameRandomDraws = same_draws
"""


@pytest.mark.parametrize("fault", ["", STORED_TYPE_IS_KEPT], ids=["mended", "put back"])
def test_a_base_stored_in_4_bits_with_bf16_embeddings_runs_in_fp16(fault, stored_in_4_bits, on_card):
    keys = f"tuning.method=qlora objective.name=grpo {REWARDED}"
    outcome = on_card("t4", *words("t4", stored_in_4_bits, keys, rows=PROMPTS), setup=fault)
    assert outcome.code == bool(fault) and ("MisuseError" in outcome.text) == bool(fault)


@pytest.mark.parametrize("fault", ["", GROUPED_KEYS_ARE_PASSED], ids=["mended", "put back"])
@pytest.mark.parametrize("command", ["generate", "train"])
def test_prefill_and_the_plain_path_avoid_a_t4s_quadratic_kernel(command, fault, on_card):
    model = save_tiny_model(Path("model").absolute(), "granite", num_key_value_heads=2, intermediate_size=96)
    given = "generate", str(model), "Add.", "--max-new-tokens", "2"
    if command == "train":
        given = words("t4", model, "fit.plain_kernels=packing")
    outcome = on_card("t4", *given, setup=fault)
    assert outcome.code == bool(fault) and ("quadratic kernel" in outcome.text) == bool(fault)


@pytest.mark.parametrize("fault", ["", TORCHS_RANDOM_STATES], ids=["mended", "put back"])
def test_attention_dropout_works_on_a_mac(fault, on_card):
    model = save_tiny_model(Path("model").absolute(), "starcoder2", attention_dropout=0.1)
    outcome = on_card("mac", *words("mac", model), setup=fault)
    assert outcome.code == bool(fault) and ("has no attribute 'device'" in outcome.text) == bool(fault)


@pytest.mark.parametrize("card", ["t4", "mac"])
def test_recomputed_layers_draw_the_same_dropout_again(card, on_card):
    model = save_tiny_model(Path("model").absolute(), attention_dropout=0.3, initializer_range=0.1)
    for layers in (0, 2):
        keys = f"tuning.dropout=0.3 train.precision=fp32 fit.recompute_layers={layers}"
        assert on_card(card, *words(card, model, keys, output=f"run-{layers}")).code == 0
    assert gap(flat(weights("run-2")), flat(weights("run-0"))) < 1e-5


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        ("x * x.new_ones(1).item()", "wait for the device"),
        ("x * torch.ones(1).to(x.device)", "not pinned"),
        ("x * torch.ones(1)", "two devices"),
        ("x @ torch.eye(x.shape[-1], device=x.device)", "matrices of the types"),
    ],
)
def test_the_pretend_card_refuses_what_a_real_one_would_punish(misuse, message, model, on_card):
    setup = f"import torch; from snugfit.model.fused import layers; layers.rotated = lambda x, *_: {misuse}"
    outcome = on_card("t4", *words("t4", model), setup=setup)
    assert outcome.code == 1 and message in outcome.text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("card", "family", "is_replayed"),
    [("t4", "qwen3_5", True), ("h100", "gpt_oss", True), ("t4", "qwen3_moe", False), ("rtx3090", "granite", True)],
)
def test_other_families_are_sampled_by_the_fast_decoder(card, family, is_replayed, on_card):
    model = save_tiny_model(Path("model").absolute(), family, initializer_range=0.1)
    given = words(card, model, f"objective.name=grpo {REWARDED}", rows=PROMPTS)
    setup = "from snugfit.sampling.decoding import padded; padded.PaddedBatch.step = None"
    if is_replayed:
        setup += "; from snugfit.sampling.decoding import trusting as t; agrees = t._agrees"
        setup += "; t._agrees = lambda core, kernels, way: way == 'graphs' and agrees(core, kernels, way)"
    outcome = on_card(card, *given, setup=setup)
    assert outcome.code == 0 and "a slower way" not in outcome.text, outcome.text
    assert all(step["rollout_probs_diff_mean"] < 2e-3 for step in steps())


NO_DEQUANTIZING_IN_A_GRAPH = """
from pretend_streams import clock
from snugfit.model import experts
def dequantize(*given, real=experts.dequantize):
    assert clock.captured is None
    return real(*given)
experts.dequantize = dequantize
"""


@pytest.mark.parametrize(
    ("card", "family"), [("rtx3090", "qwen3_5_moe"), ("rtx3090", "gemma4-moe"), ("h100", "gpt_oss")]
)
def test_4_bit_experts_are_sampled_in_a_graph_without_being_dequantized(card, family, on_card):
    model = save_tiny_model(Path("model").absolute(), family, initializer_range=0.1)
    given = words(card, model, f"tuning.method=qlora objective.name=grpo {REWARDED}", rows=PROMPTS)
    outcome = on_card(card, *given, setup=NO_DEQUANTIZING_IN_A_GRAPH)
    assert outcome.code == 0 and "a slower way" not in outcome.text
    assert {"graph", "four_bit_matmul"} <= outcome.used and "groups" not in outcome.used
    assert all(step["rollout_probs_diff_mean"] < 2e-3 for step in steps())


NAMES_THE_STREAMS = """
import pretend_streams
begin, streams = pretend_streams.Graph.capture_begin, []
def capture_begin(*given, **named):
    streams.append(pretend_streams.clock.side_stream)
    print(f"capturing on stream {streams.index(streams[-1])}.", flush=True)
    begin(*given, **named)
pretend_streams.Graph.capture_begin = capture_begin
"""


def test_every_batch_of_sampling_captures_on_the_same_stream(model, on_card):
    given = words("t4", model, f"objective.name=grpo {REWARDED} train.steps=4", rows=PROMPTS)
    streams = re.findall(r"capturing on stream (\d+)", on_card("t4", *given, setup=NAMES_THE_STREAMS).text)
    assert len(streams) > 4 and set(streams) == {"0"}


STALE_GRAPH = "import pretend_streams; pretend_streams.Graph.replay = lambda _: None"
WRONG_DECODER = "from snugfit.sampling.decoding import caches; caches.SlotCache.visible = lambda *_: 1 / 0"


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (STALE_GRAPH, "with a CUDA graph is off by"),
        (WRONG_DECODER, "with the fast decoder fails with ZeroDivisionError"),
    ],
    ids=["graph", "decoder"],
)
def test_a_way_of_sampling_that_is_wrong_gives_way_to_a_plainer_one(fault, message, model, on_card):
    keys = f"objective.name=grpo {REWARDED}"
    outcome = on_card("t4", *words("t4", model, keys, rows=PROMPTS), setup=fault)
    assert outcome.code == 0 and outcome.text.count(message) == 1
    assert all(step["rollout_probs_diff_mean"] < 2e-4 for step in steps())


def test_an_h100_is_kept_from_cudnns_attention(model, on_card):
    setup = "import torch; torch.backends.cuda.enable_cudnn_sdp = lambda _: None"
    assert "would go to cuDNN" in on_card("h100", "generate", str(model), "Add.", setup=setup).text


@pytest.mark.parametrize(("card", "name"), [("t4", "t4"), ("mac", "m3-max")])
def test_a_run_is_planned_for_the_card_that_it_finds_and_stays_within_the_plan(card, name, model, on_card):
    outcome = on_card(card, *words(card, model, "train.precision=auto"), planned=True)
    plan = record()["plan"]
    assert outcome.code == 0 and "warning" not in outcome.text
    assert plan["gpu"].startswith(name) and plan["settings"]["precision"] == PRECISIONS[card]
    assert plan["settings"]["plain_kernels"] == [] and record()["peak_used_bytes"] <= plan["needed_bytes"]
