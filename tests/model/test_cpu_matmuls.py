"""A CPU's precision and matmul library follow from timings, which are taken once."""

import pytest
import torch

from snugfit.files import cache_folder
from snugfit.model import cpu_matmuls
from snugfit.model.cpu_matmuls import CpuMatmuls, fastest_matmuls
from snugfit.model.devices import find_device

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this build of torch has no oneDNN")


@pytest.fixture(autouse=True)
def _measuring(monkeypatch):
    monkeypatch.delenv("SNUGFIT_MEASURE_CPU")
    fastest_matmuls.cache_clear()
    yield
    fastest_matmuls.cache_clear()


def in_a_new_process(monkeypatch, seconds, **features):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": "Any"} | features)
    monkeypatch.setattr(cpu_matmuls, "_least_seconds", lambda matmuls: {name: seconds.get(name, 1) for name in matmuls})
    fastest_matmuls.cache_clear()
    return find_device(on_cpu=True)


@pytest.mark.parametrize(
    ("seconds", "features", "expected"),
    [
        ({"onednn": 0.98}, {"cpu_name": "AMD EPYC"}, CpuMatmuls()),
        ({"onednn": 0.7}, {"cpu_name": "Intel Xeon"}, CpuMatmuls(onednn=True)),
        ({"onednn, few rows": 0.4}, {}, CpuMatmuls(onednn_for_few_rows=True)),
        ({"bf16": 0.5}, {"avx512_bf16": True}, CpuMatmuls(bf16=True)),
        ({"bf16": 0.5, "onednn": 0.6}, {"avx512_bf16": True}, CpuMatmuls(onednn=True)),
        ({"int8": 0.4}, {"avx512_vnni": True}, CpuMatmuls(int8=True)),
        ({"int8": 0.4, "bf16": 0.5}, {"avx512_vnni": True, "amx_bf16": True}, CpuMatmuls(bf16=True)),
        ({"int8": 0.1}, {"avx512_vnni": False}, CpuMatmuls()),
        ({"bf16": 3}, {"amx_bf16": True}, CpuMatmuls()),
        ({"bf16": 0.1}, {"avx512_bf16": False}, CpuMatmuls()),
    ],
)
def test_the_timings_decide(seconds, features, expected, monkeypatch):
    device = in_a_new_process(monkeypatch, seconds, **features)
    assert device.cpu_matmuls == expected and device.fastest_precision == ("bf16" if expected.bf16 else "fp32")


def test_a_machine_keeps_its_choice_and_another_makes_its_own(monkeypatch):
    assert in_a_new_process(monkeypatch, {"onednn": 0.5}).cpu_matmuls.onednn
    assert in_a_new_process(monkeypatch, {"onednn": 2}).cpu_matmuls.onednn
    assert not in_a_new_process(monkeypatch, {"onednn": 2}, cpu_name="Another").cpu_matmuls.onednn


def test_the_choices_of_an_earlier_release_stay_when_another_is_added(monkeypatch):
    in_a_new_process(monkeypatch, {}, amx_bf16=True)
    (file,) = (cache_folder() / "devices").iterdir()
    file.write_text('{"bf16": true, "onednn": false, "onednn_for_few_rows": false}')
    found = in_a_new_process(monkeypatch, {"int8": 0.4}, amx_bf16=True, avx512_vnni=True).cpu_matmuls
    assert found == CpuMatmuls(bf16=True, int8=True)


def test_a_damaged_choice_is_measured_again_without_drawing_random_numbers():
    state = torch.get_rng_state()
    fastest_matmuls()
    (file,) = (cache_folder() / "devices").iterdir()
    file.write_text("[1")
    fastest_matmuls.cache_clear()
    fastest_matmuls()
    assert "onednn" in file.read_text() and torch.equal(state, torch.get_rng_state())


def test_measuring_can_be_turned_off(monkeypatch):
    monkeypatch.setenv("SNUGFIT_MEASURE_CPU", "0")
    assert in_a_new_process(monkeypatch, {"onednn": 0.1}).cpu_matmuls == CpuMatmuls()
