"""The traced peak against real tensors. `pytest -s` shows the errors."""

import json
import os
import subprocess
import sys
from dataclasses import replace

import peaks
import pytest
from exporting.tuned import save_adapter
from peaks import real_peak
from runs import job
from sweeps import slow
from tiny import CURRENT_FAMILIES, save_tiny_model

import snugfit
from snugfit.model.attention.layout import Layout
from snugfit.model.loading import load_config
from snugfit.planning.cards import find_card
from snugfit.planning.meta_model import MetaModel
from snugfit.planning.tracing import Tracer
from snugfit.planning.workload import Rows, Workload
from snugfit.step.ranks import STORE_VARIABLE

_DEEPER = {"num_hidden_layers": 5, "hidden_size": 128, "vocab_size": 2048, "max_position_embeddings": 8192}
_WINDOWS = {"sliding_window": 300, "layer_types": ["sliding_attention", "full_attention"] * 2 + ["sliding_attention"]}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "method", "length", "rows", "keys"),
    [
        ("llama", "lora", 256, 1, "fit.recompute_layers=none"),
        ("llama", "lora", 1024, 1, "fit.recompute_layers=2"),
        ("llama", "lora", 4096, 1, "fit.recompute_layers=all"),
        ("llama", "lora", 2048, 1, "fit.recompute_layers=all fit.recompute_span=2"),
        ("qwen2", "full", 1024, 1, "fit.recompute_layers=4 fit.recompute_span=3"),
        ("llama", "lora", 8192, 1, "fit.recompute_layers=none"),
        ("llama", "full", 256, 4, "fit.micro_batch_tokens=512 fit.recompute_layers=1"),
        ("llama", "qlora", 512, 2, "fit.micro_batch_tokens=1024 tuning.double_quant=false"),
        ("qwen2", "lora", 256, 8, "fit.micro_batch_tokens=2048 fit.recompute_layers=4"),
        ("qwen2", "full", 1024, 1, "fit.recompute_layers=all"),
        ("qwen2", "qlora", 2048, 1, "fit.recompute_layers=all train.optimizer=adamw_8bit"),
        ("qwen2", "lora", 512, 1, "tuning.targets=[q_proj,v_proj,lm_head] tuning.dropout=0.1"),
        ("qwen3", "lora", 512, 1, "train.precision=bf16"),
        ("qwen2", "lora", 512, 1, "train.int8=all"),
        ("qwen2", "lora", 2048, 1, "train.int8=all train.precision=bf16 fit.recompute_layers=all"),
        ("llama", "lora", 512, 1, "train.int8=backward fit.recompute_layers=2"),
        ("llama", "qlora", 512, 1, "train.int8=all"),
        ("llama", "lora", 512, 1, "train.int8=all objective.name=dpo"),
        ("qwen3_moe", "lora", 512, 1, "train.int8=all"),
        ("qwen3", "full", 512, 1, "train.precision=bf16 fit.recompute_layers=3"),
        ("qwen3", "full", 256, 2, "train.precision=bf16-pure fit.micro_batch_tokens=512"),
        ("qwen3_moe", "lora", 512, 1, "fit.recompute_layers=none"),
        ("qwen3_moe", "full", 512, 1, "fit.recompute_layers=all"),
        ("mistral", "lora", 2048, 1, "fit.recompute_layers=3"),
        ("starcoder2", "full", 1024, 1, "fit.recompute_layers=none"),
        ("gemma", "lora", 1024, 2, "fit.micro_batch_tokens=1024 fit.share_prefixes=false"),
        ("gemma2", "lora", 1024, 1, "fit.recompute_layers=all"),
        ("gemma3_text", "full", 1024, 1, "fit.recompute_layers=2"),
        ("gpt_neox", "full", 2048, 1, "fit.recompute_layers=all"),
        ("gpt2", "lora", 1024, 1, "fit.recompute_layers=none"),
        ("llama", "lora", 512, 1, "objective.name=dpo fit.recompute_layers=2"),
        ("llama", "lora", 512, 1, "objective.name=dpo tuning.adapter=adapter tuning.rank=64"),
        ("llama", "lora", 256, 1, "objective.name=grpo objective.beta=0.1 objective.group_size=2"),
        ("llama", "lora", 256, 1, "objective.name=sdpo objective.group_size=2 fit.recompute_layers=all"),
        ("qwen2", "lora", 512, 1, "objective.name=sdft fit.recompute_layers=all"),
    ],
)
def test_peak_bytes_is_within_two_percent(family, method, length, rows, keys, tmp_path):
    windows = _WINDOWS if family in ("gemma2", "gemma3_text") else {}
    windows = {"sliding_window": 300} if family in ("mistral", "starcoder2") else windows
    folder = save_tiny_model(tmp_path / "model", family, **_DEEPER, **windows)
    if "tuning.adapter" in keys:  # The reference is then a copy of the adapter.
        save_adapter(folder, "adapter", rank=64)
    usual = f"model={folder} tuning.method={method} data.max_length={length} train.batch_size={rows} hardware.gpu=cpu"
    recipe = snugfit.load_recipe(overrides=f"{usual} train.precision=fp32 {keys}".split())
    plan = snugfit.plan(recipe, rows=rows)
    measured = real_peak(recipe, plan.run_settings())
    print(f"{plan.peak_bytes / measured - 1:+.2%}")
    assert plan.peak_bytes == pytest.approx(measured, rel=0.02)


@pytest.mark.parametrize(("method", "recomputed"), [("qlora", "all"), ("lora", "none"), ("full", 2)])
@pytest.mark.parametrize("family", CURRENT_FAMILIES)
@pytest.mark.slow
def test_so_it_is_for_current_families(family, method, recomputed, tmp_path):
    shape = _DEEPER | {"num_hidden_layers": 6}
    if kinds := CURRENT_FAMILIES[family].get("layer_types"):
        shape |= {"layer_types": kinds[:2] * 3} | ({"sliding_window": 300} if "sliding_attention" in kinds else {})
    folder = save_tiny_model(tmp_path / "model", family, **shape, vocab_size_per_layer_input=2048)
    keys = f"tuning.method={method} fit.recompute_layers={recomputed} data.max_length=768 train.batch_size=1"
    recipe = snugfit.load_recipe(overrides=f"model={folder} hardware.gpu=cpu train.precision=fp32 {keys}".split())
    plan = snugfit.plan(recipe, rows=1)
    measured = real_peak(recipe, plan.run_settings())
    print(f"{plan.peak_bytes / measured - 1:+.2%}")
    assert plan.peak_bytes == pytest.approx(measured, rel=0.02)


@pytest.mark.parametrize("recomputed", [slow("none"), "all"])
def test_so_it_is_for_uneven_rows_that_share_prefixes(recomputed, tmp_path):
    folder = save_tiny_model(tmp_path / "model", **_DEEPER | {"num_hidden_layers": 3})
    sizes = [20, 700, 35, 150, 10, 400, 110, 60]
    rows = [{"prompt": "#" * 300 * (size % 3 > 0) + str(size), "completion": "?" * size} for size in sizes]
    keys = f"data.split=[1,0,0] train.batch_size=8 fit.micro_batch_tokens=4096 fit.recompute_layers={recomputed}"
    recipe = snugfit.load_recipe(overrides=job(folder, *keys.split(), rows=rows))
    plan, samples = snugfit.plan(recipe), [sample for row in snugfit.prepare(recipe).train for sample in row]
    measured = real_peak(recipe, plan.run_settings(), samples)
    print(f"{plan.peak_bytes / measured - 1:+.2%}")
    assert plan.peak_bytes == pytest.approx(measured, rel=0.02)


def test_shorter_passes_recompute_less_and_stay_within_the_plan(tmp_path):
    folder = save_tiny_model(tmp_path / "model", **_DEEPER, intermediate_size=512)
    rows = [{"prompt": str(size), "completion": "?" * size} for size in (1000, 450, 200)]
    keys = "data.split=[1,0,0] fit.micro_batch_tokens=512 fit.recompute_layers=3"
    recipe = snugfit.load_recipe(overrides=job(folder, *keys.split(), rows=rows))
    plan, (longest, *others) = snugfit.plan(recipe), [row[0] for row in snugfit.prepare(recipe).train]
    fixed = plan.run_settings()
    adapting = replace(fixed, planned_tokens=len(longest))
    assert fixed.planned_tokens is None and [adapting.recomputed_in(len(one), 5) for one in others] == [1, 0]
    assert real_peak(recipe, fixed, others) < real_peak(recipe, adapting, others) < plan.peak_bytes


@pytest.mark.slow
def test_each_process_of_a_sharded_run_is_within_five_percent(tmp_path):
    folder = save_tiny_model(tmp_path / "model", **_DEEPER, intermediate_size=512)
    usual = f"model={folder} hardware.gpu=cpu fit.sharding=shard train.batch_size=2 train.precision=fp32"
    jobs = [
        f"{usual} tuning.method={method} data.max_length={length} fit.recompute_layers={recomputed}"
        for method, length, recomputed in (
            ("lora", 256, "all"),
            ("qlora", 256, "all"),
            ("full", 512, "none"),
            ("full objective.name=sdft objective.max_new_tokens=64 fit.gather_to_sample=false", 256, "all"),
        )
    ]
    meeting = {"WORLD_SIZE": "2", STORE_VARIABLE: (tmp_path / "store").as_uri(), "GLOO_SOCKET_IFNAME": "lo"}
    processes = [
        subprocess.Popen(
            [sys.executable, peaks.__file__, *jobs], env=os.environ | meeting | {"RANK": rank}, stdout=subprocess.PIPE
        )
        for rank in "01"
    ]
    try:
        lines = [line for process in processes for line in process.communicate(timeout=300)[0].splitlines()]
    finally:
        for process in processes:
            process.kill()
    found = [json.loads(line) for line in lines if line.startswith(b"{")]
    errors = [figures["planned"] / figures["measured"] - 1 for figures in found]
    print(*(f"{error:+.2%}" for error in errors))
    assert len(errors) == 2 * len(jobs) and max(map(abs, errors)) < 0.05


def traced_work(model, keys, learning=True):
    recipe = snugfit.load_recipe(overrides=f"model={model} hardware.gpu=t4 data.max_length=256 {keys}".split())
    settings, workload = snugfit.plan(recipe, rows=1).run_settings(), Workload(recipe, Rows.alike(1, 256))
    tracer = Tracer(MetaModel(load_config(str(model)), recipe), find_card("t4").device)
    stages = tracer.timeline(settings, workload.worst_packs(settings)[0], learning)
    return sum(stage.usage.flops for stage in stages), sum(stage.usage.calls for stage in stages)


def test_the_trace_has_the_runs_compiled_functions_and_its_validation_loss(tiny_model):
    (flops, calls), compiled = (traced_work(tiny_model, f"fit.compile={value}") for value in ("false", "true"))
    assert compiled[0] == flops and compiled[1] < 0.8 * calls
    # DPO validates two answers, each under the model and under its reference.
    sft, dpo = (traced_work(tiny_model, f"objective.name={name}", learning=False)[0] for name in ("sft", "dpo"))
    assert dpo > 3 * sft


def test_one_recurrent_step_of_each_size_stands_for_them_all(tmp_path, monkeypatch):
    model = save_tiny_model(tmp_path / "hybrid", "qwen3_5")
    shortened = traced_work(model, "")
    monkeypatch.setattr(Layout, "in_sequence", property(lambda _: list, lambda *_: None))
    assert shortened == traced_work(model, "")
