"""Cards and Macs: their names, the margins that plans leave on them, and what is read from a card that is present."""

from types import SimpleNamespace

import pytest
import torch

import snugfit
from snugfit.model import devices
from snugfit.planning import fitting, hardware
from snugfit.planning.cards import find_card
from snugfit.planning.time_model import table_rates
from snugfit.recipe.schema import Hardware
from snugfit.training.memory_cap import MemoryCap

MIB, GIB = 2**20, 2**30
CODER = "model=Qwen/Qwen2.5-Coder-7B-Instruct"


def plan(keys):
    return snugfit.plan(snugfit.load_recipe(overrides=keys.split()), rows=64)


@pytest.fixture
def present(monkeypatch):
    """Make torch answer as it would with this card, of whose 15 GiB 10 are free."""

    def plug_in(name, capability):
        answers = {
            "is_available": True,
            "device_count": 1,
            "current_device": 0,
            "get_device_name": name,
            "get_device_capability": capability,
            "get_device_properties": SimpleNamespace(multi_processor_count=40, total_memory=15 * GIB),
            "get_arch_list": ["sm_75", "sm_80", "sm_90a", "compute_120"],
            "mem_get_info": (10 * GIB, 15 * GIB),
            "memory_reserved": 0,
            "reset_peak_memory_stats": None,
            "is_bf16_supported": True,
        }
        backend = SimpleNamespace(**{name: lambda *_, answer=answer: answer for name, answer in answers.items()})
        monkeypatch.setattr(devices, "_best_kind", lambda: "cuda")
        monkeypatch.setattr(torch, "get_device_module", lambda _: backend)
        monkeypatch.setattr(
            "snugfit.planning.planner.measured_rates", lambda target, one, _: table_rates(target, one.precision)
        )
        return backend

    return plug_in


@pytest.mark.parametrize(
    ("name", "capability", "card", "kernels_missing"),
    [("Tesla T4", (7, 5), "t4", False), ("Tesla P100-PCIE-16GB", (6, 0), "p100", True)],
)
def test_a_present_card_is_detected_and_not_trusted_about_bf16(
    name, capability, card, kernels_missing, tiny_model, present
):
    present(name, capability)
    made = plan(f"model={tiny_model} data.max_length=64")
    assert (made.gpu, made.settings["precision"]) == (card, "fp16")
    assert made.available_bytes == 10 * GIB + made.context_bytes
    assert any("This build of torch has no kernels" in text for text in made.advice) == kernels_missing


def test_the_allocators_cap_leaves_part_of_the_free_memory_alone(present):
    backend, fractions = present("Tesla T4", (7, 5)), []
    backend.set_per_process_memory_fraction = lambda fraction, _: fractions.append(fraction)
    target = hardware.find_target(Hardware())
    MemoryCap(target.device, target.available, target.context, target.headroom)
    assert fractions == [pytest.approx((10 * GIB - 256 * MIB) / (15 * GIB))]


@pytest.mark.parametrize(
    ("given", "name"),
    [
        ("NVIDIA A100-SXM4-80GB", "a100-80"),
        ("NVIDIA H100 80GB HBM3", "h100"),
        ("NVIDIA RTX A6000", "a6000"),
        ("NVIDIA GeForce RTX 4060", "rtx4060"),
        ("RTX 4060 Ti 16GB", "rtx4060ti-16"),
        ("4070 Ti Super", "rtx4070ti-super"),
        ("rtx3060-12", "rtx3060"),
        ("m3-max", "m3-max-36"),
        ("MacBook Pro M2 Pro 32GB", "m2-pro-32"),
        ("mac-32", "mac-32"),
        ("rtx4065", None),
        ("", None),
    ],
)
def test_cards_are_found_by_the_names_that_drivers_and_people_give_them(given, name):
    assert getattr(find_card(given), "name", None) == name


@pytest.mark.parametrize(("name", "logged_mib"), [("t4", 141), ("rtx4060", 115), ("rtx4090", 503), ("a100-40", 500)])
def test_a_context_is_planned_a_little_larger_than_logs_show_it(name, logged_mib):
    assert logged_mib <= find_card(name).context_bytes / MIB <= 1.35 * logged_mib


def test_several_cards_each_allow_for_nccl():
    one, two = (hardware.card_target(find_card("a100-80"), Hardware(count=count)) for count in (1, 2))
    assert two.context - one.context >= 688 * 10**6


def test_a_mac_keeps_memory_for_the_system_and_is_slower_than_a_3090():
    keys = "model=Qwen/Qwen2.5-Coder-1.5B data.max_length=1024 fit.micro_batch_tokens=1024"
    mac, card = plan(f"{keys} hardware.gpu=m3-max hardware.memory=32GB"), plan(f"{keys} hardware.gpu=rtx3090")
    assert mac.fits and mac.available_bytes == pytest.approx(2 / 3 * 32 * GIB, rel=1e-3)
    assert mac.tokens_per_second < card.tokens_per_second / 3


@pytest.mark.slow
def test_auto_leaves_the_end_of_a_card_free_unless_that_costs_speed(monkeypatch):
    keys = f"{CODER} data.max_length=8192 hardware.gpu=a100-40"
    careful = plan(keys)
    monkeypatch.setattr(fitting, "_WORTH_THE_RISK", 1.0)
    greedy = plan(keys)
    assert careful.needed_bytes <= 0.95 * careful.available_bytes < greedy.needed_bytes
    assert careful.tokens_per_second < greedy.tokens_per_second < 1.03 * careful.tokens_per_second


def test_a_job_that_fits_only_with_the_end_of_the_card_still_fits(tiny_model):
    keys = f"model={tiny_model} data.max_length=64 tuning.method=lora hardware.gpu=t4 hardware.memory="
    least = plan(f"{keys}100MiB").needed_bytes
    assert plan(f"{keys}{least // 1024 + 1}KiB").fits
