"""`snugfit plan` as it is used: settings, alternatives, advice and arguments."""

import re
from types import SimpleNamespace

import pytest
from runs import job
from tiny import read_jsonl, save_tiny_model, tiny_config

import snugfit
from snugfit.planning import advice, hardware
from snugfit.planning.cards import CARDS

CODER = "model=Qwen/Qwen2.5-Coder-7B"


def plan(keys, rows=64, **options):
    return snugfit.plan(snugfit.load_recipe(overrides=keys.split()), rows=rows, **options)


def offers(made):
    return [re.findall(r"[\w.]+=[\w-]+", text) for text in made.advice if text.startswith("It would fit")]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """The keys of a small job, whose model is a config and nothing else."""
    file = tmp_path_factory.mktemp("config") / "config.json"
    tiny_config(num_hidden_layers=1).to_json_file(file)
    return f"model={file} data.max_length=512 train.batch_size=16 fit.micro_batch_tokens=512"


def test_what_the_recipe_fixes_stays_fixed():
    fixed = {"micro_batch_tokens": 4096, "recompute_layers": 5, "offload": True, "sharding": "shard"}
    keys = " ".join(f"fit.{key}={value}" for key, value in fixed.items())
    made = plan(f"{CODER} hardware.gpu=h200 hardware.count=2 train.precision=fp16 {keys}")
    assert made.fits and made.settings.items() >= (fixed | {"precision": "fp16"}).items()
    assert "auto" not in made.settings.values()
    assert sum(made.breakdown.values()) == made.needed_bytes


@pytest.mark.slow
def test_no_more_layers_are_recomputed_than_memory_demands():
    keys = f"{CODER} hardware.gpu=rtx3090 tuning.method=lora fit.micro_batch_tokens=4096 fit.offload=false"
    keys += " fit.stream_layers=none fit.keep_attention=false"
    layers = plan(keys).settings["recompute_layers"]
    fewer, far_fewer = (plan(f"{keys} fit.recompute_layers={layers - less}") for less in (1, 4))
    assert 0 < layers < 28 and fewer.needed_bytes > 0.95 * fewer.available_bytes and not far_fewer.fits
    assert offers(far_fewer)[0][1] == "fit.recompute_layers=auto"


@pytest.mark.slow
def test_spans_are_for_when_the_inputs_fit_neither_on_the_card_nor_on_the_host():
    keys = f"{CODER} hardware.gpu=t4 tuning.method=qlora data.max_length=24576"
    offloaded, spanned = plan(keys), plan(f"{keys} hardware.host_memory=5GiB")
    assert (offloaded.settings["offload"], offloaded.settings["recompute_span"]) == (True, 1)
    assert spanned.fits and not spanned.settings["offload"] and spanned.settings["recompute_span"] > 1
    assert spanned.tokens_per_second < 0.95 * offloaded.tokens_per_second


def test_a_few_long_rows_do_not_make_the_others_recompute(tiny_model):
    rows = [{"prompt": str(index), "completion": "?" * (4000 if index == 0 else 900)} for index in range(16)]
    wide = "hidden_size=4096 intermediate_size=14336 num_hidden_layers=16"
    keys = [f"model_overrides.{key}" for key in wide.split()]
    keys += ["hardware.gpu=t4", "train.precision=fp16", "train.batch_size=16", "data.split=[1,0,0]"]
    recipe = snugfit.load_recipe(overrides=job(tiny_model, *keys, "hardware.memory=9GiB", rows=rows))
    made = snugfit.plan(recipe)
    settings = made.run_settings()
    assert settings.micro_batch_tokens < 4000 < settings.planned_tokens
    assert settings.recomputed_in(1000, 16) < settings.recompute_layers
    alike = snugfit.plan(recipe.replace({"fit.recompute_layers": settings.recompute_layers}))
    assert made.tokens_per_second > 1.05 * alike.tokens_per_second


def test_a_plan_says_when_the_recipe_overrules_the_size_given(tiny, capsys):
    assert plan(f"{tiny} train.steps=2 hardware.gpu=t4", rows=1000).steps == 2
    assert "train.steps decides how long the run is, whatever --rows says" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        (
            "tuning.method=lora train.int8=none hardware.gpu=t4 fit.stream_layers=none",
            ["fit.stream_layers", "train.int8", "tuning.method", "hardware.gpu", "hardware.count"],
        ),
        (
            "tuning.rank=256 hardware.gpu=t4 hardware.memory=14GiB fit.stream_layers=none",
            ["tuning.rank", "hardware.gpu"],
        ),
        ("tuning.method=full hardware.gpu=a100-80 hardware.reserved=78GB fit.sharding=replicate", ["tuning.method"]),
        ("hardware.gpu=t4 hardware.host_memory=2GB", ["hardware.host_memory"]),
    ],
)
@pytest.mark.slow
def test_each_alternative_fits(keys, expected):
    made = plan(f"{CODER} {keys}")
    assert not made.fits
    assert set(expected) <= {offer[0].partition("=")[0] for offer in offers(made)}
    for offer in offers(made):
        assert plan(f"{CODER} {keys} {' '.join(offer)}").fits, offer


@pytest.mark.slow
def test_a_shorter_length_comes_with_the_share_of_rows_that_it_loses(cli, tmp_path):
    model = save_tiny_model(tmp_path / "model", max_position_embeddings=8192)
    rows = [{"prompt": f"{index}", "completion": "#" * (100 if index else 4000)} for index in range(8)]
    words = job(model, "hardware.gpu=t4", "hardware.memory=419MiB", "data.split=[1,0,0]", rows=rows)
    outcome = cli("plan", *words)
    assert outcome.code == 3
    (shorter,) = re.findall(r"(data.max_length=\d+), which loses 12.5% of the rows", outcome.out)
    assert cli("plan", *words, shorter).code == 0


def test_a_job_that_does_not_fit_exits_with_3_and_its_figures(cli, tiny):
    outcome = cli("plan", *tiny.split(), "hardware.gpu=t4", "hardware.memory=100MiB", "--json")
    made = outcome.json
    assert outcome.code == made["error"]["code"] == 3
    assert not made["fits"] and made["peak_bytes"] < made["needed_bytes"] > made["available_bytes"] == 100 * 2**20
    assert "It would fit with hardware.memory=auto" in made["error"]["message"]


def test_the_display_has_the_verdict_then_the_bar(cli, tiny):
    verdict, _, bar, *details = cli("plan", *tiny.split(), "hardware.gpu=t4", "--rows", "160").out.splitlines()
    assert verdict.startswith("Fits: ") and "of 14.56 GiB on t4" in verdict
    assert re.fullmatch(r"  \[.{60}\]", bar)
    assert "  Work      10 steps, 81,920 tokens" in details


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ("hardware.gpu=t4 train.precision=bf16", "bf16 is emulated on t4"),
        ("hardware.gpu=p100 train.precision=bf16", "bf16 is emulated on p100"),
        ("hardware.gpu=p100", "cu126"),
        ("model_overrides.max_position_embeddings=256", "past the model's context of 256"),
        ("train.warmup=100", "longer than the run of 4"),
        ("train.learning_rate=1e-6", "far off for lora"),
        ("tuning.method=full train.learning_rate=1e-3", "far off for full"),
        ("tuning.method=full train.batch_size=2", "1,024 tokens a step"),
        ("train.epochs=1000 train.time_limit=1s", "longer than train.time_limit"),
        ("hardware.memory=100GB", "more than a100-40 has free"),
        ("fit.sharding=shard", "nothing is sharded"),
        ("hardware.gpu=mine hardware.memory=8GB", "The time is a guess"),
    ],
)
def test_advice(keys, words, tiny):
    assert any(words in text for text in plan(f"{tiny} hardware.gpu=a100-40 {keys}").advice)


@pytest.mark.parametrize("keys", ["", "tuning.method=full train.precision=bf16 train.time_limit=1h"])
def test_a_sound_job_gets_no_advice(keys, tiny):
    assert plan(f"{tiny} hardware.gpu=a100-40 {keys}").advice == []


def test_rope_scaling_lengthens_the_context():
    yarn = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 1024}
    assert advice.context_length(tiny_config()) == 1024
    assert advice.context_length(tiny_config(rope_parameters=yarn)) == 4096


@pytest.mark.parametrize(("free", "words"), [(2**10, "The checkpoints and the result may need"), (2**19, "A merged")])
def test_a_disk_that_will_fill_up_is_named_before_the_run(free, words, tiny, monkeypatch):
    monkeypatch.setattr(hardware.shutil, "disk_usage", lambda _: SimpleNamespace(free=free))
    made = plan(f"{tiny} hardware.gpu=cpu tuning.rank=1 model_overrides.vocab_size=4096")
    assert any(text.startswith(words) for text in made.advice)


@pytest.mark.slow
def test_a_free_notebooks_disk_and_memory_are_minded():
    keys = "model=Qwen/Qwen2.5-Coder-14B hardware.gpu=t4 data.max_length=24576 tuning.method=qlora fit.offload=true"
    text = " ".join(plan(f"{keys} hardware.count=1 tuning.rank=4 fit.recompute_layers=all").advice)
    assert "Kaggle keeps 20 GB" in text and "Colab notebook has about 12 GB" in text


def test_a_card_can_be_described():
    keys = f"{CODER} hardware.gpu=mine hardware.memory=48GiB hardware.capability=7.5 hardware.price=2"
    slow, fast = (plan(f"{keys} hardware.tflops={100 * n} hardware.bandwidth={500 * n}") for n in (1, 2))
    assert (slow.gpu, slow.available_bytes, slow.settings["precision"]) == ("mine", 48 * 2**30, "fp16")
    assert fast.tokens_per_second == pytest.approx(2 * slow.tokens_per_second, rel=0.02)
    assert slow.cost.high == pytest.approx(2 * slow.seconds.high / 3600)


def test_compare_has_a_row_for_each_card_and_the_recipes_own(cli, tiny):
    words = [*tiny.split(), "hardware.gpu=mine", "hardware.memory=100MiB", "--rows", "1M", "--compare"]
    outcome = cli("plan", *words, "--json")
    assert outcome.code == 0
    rows = outcome.json["compare"]
    assert [(row["gpu"], row["fits"]) for row in rows] == [*((card.name, True) for card in CARDS), ("mine", False)]
    assert [row["cost"] is None for row in rows[:-1]] == [card.price is None for card in CARDS]
    hours, dollars = rows[0]["seconds"]["expected"] / 3600, rows[0]["cost"]["expected"]
    assert re.search(rf"^t4 +yes .* {hours:.2f} +{dollars:.2f}  LoRA, fp16", outcome.err, re.MULTILINE)


@pytest.mark.parametrize(
    ("flag", "size", "steps"), [("--rows", "33", 3), ("--tokens", "1e6", 123), ("--rows", "2k", 125)]
)
def test_rows_and_tokens_stand_in_for_data(flag, size, steps, cli, tiny):
    assert cli("plan", *tiny.split(), "hardware.gpu=t4", flag, size, "--json").json["steps"] == steps


def test_the_datas_own_lengths_are_used(cli, tiny_model):
    words = job(tiny_model, "hardware.gpu=t4", "data.split=[1,0,0]")
    cli("prepare", *words, "--dump", "dump")
    lengths = [len(row["input_ids"]) for row in read_jsonl("dump/train.jsonl")]
    made = cli("plan", *words, "--json").json
    assert made["tokens"] == sum(lengths)
    assert max(lengths) <= made["settings"]["micro_batch_tokens"] <= 4 * max(lengths)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--rows 5 --tokens 5", "Keep one"),
        ("--rows 0", "from 1 up"),
        ("--tokens many", "such as"),
        ("--micro-batch 2", "Add --stock"),
        ("--stock fit.recompute_layers=3", "all layers or none"),
        ("hardware.gpu=a1000", "The nearest is `a100"),
        ("hardware.gpu=t4 hardware.reserved=20GB", "leaves nothing"),
        ("train.optimizer=adamw_8bit fit.sharding=shard", "cannot be sharded"),
        ("model=nobody/nothing", "could not be fetched"),
    ],
)
def test_bad_input_is_refused(words, message, cli, tiny):
    outcome = cli("plan", *tiny.split(), *words.split())
    assert outcome.code == 2 and message in outcome.err


def test_targets_may_name_single_layers(tiny):
    keys = "model_overrides.num_hidden_layers=6 tuning.targets=[layers.4.self_attn.q_proj] hardware.gpu=t4"
    assert plan(f"{tiny} {keys}").breakdown["gradients"] == 4 * 16 * (64 + 64)
