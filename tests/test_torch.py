"""Stock torch, and layers that wrap it."""

import torch
from torch.nn import functional

from tests.diagnosis import diagnose, findings, with_status
from verification import layers

FAULTS = {
    *("dimensions_of_size_one", "state_layout", "backward_keeps_the_statistics_of_its_forward"),
    *("constant_channel_gives_the_shift", "long_reductions_do_not_drift"),
    *("half_precision_forward", "half_precision_backward"),
}


def test_each_of_torchs_faults_is_found_and_listed():
    subject = diagnose("torch", strict=True)
    assert subject["verdict"] == "conforms_with_exceptions"
    assert set(findings(subject, "known")) == FAULTS


def test_the_custom_layer_passes_every_check():
    assert set(diagnose("custom", seed=5)["counts"]) == {"passed"}


def test_a_wrapper_inherits_them():
    subject = diagnose(functional.batch_norm, seed=3)
    assert [
        (f["claim"], f["message"]) for f in subject["findings"] if f["status"] == "violated"
    ] == []
    assert subject["verdict"] == "conforms_with_exceptions"
    assert set(findings(subject, "inherited")) == FAULTS
    assert (
        diagnose(torch.nn.BatchNorm2d, claims=["half_range"], strict=True)["verdict"] == "deviates"
    )


def test_a_fault_of_its_own_on_torchs_cases_is_not_inherited():
    class HalfSteps(layers.BatchNorm2d):
        def forward(self, input):
            return super().forward(input) * 3 / 3

    subject = diagnose(HalfSteps, claims=["half_precision_forward"], dtypes=["bfloat16"])
    assert (with_status(subject), with_status(subject, "inherited")) == (
        {"half_precision_forward"},
        set(),
    )


def test_a_wrapper_that_reshapes_inherits_them_too():
    class Flat(torch.nn.BatchNorm1d):
        def forward(self, x):
            last = x.movedim(1, -1)
            return super().forward(last.reshape(-1, x.shape[1])).view(last.shape).movedim(-1, 1)

    subject = diagnose(Flat)
    assert findings(subject) == [] and "state_layout" in findings(subject, "inherited")


def test_a_wrappers_own_fault_is_not_cured_by_a_right_kernel():
    class RoundsItsInput(torch.nn.BatchNorm2d):
        def forward(self, x):
            return super().forward(x.bfloat16().to(x.dtype))

    subject = diagnose(RoundsItsInput, claims=["half_precision_forward"], dtypes=["float16"])
    assert subject["counts"] == {"violated": 1}


def test_a_wrapper_does_not_inherit_torchs_convention():
    subject = diagnose(torch.nn.BatchNorm2d, claims=["eps_default"], convention="keras")
    assert subject["counts"] == {"violated": 1}


def test_on_a_torch_with_no_baseline_its_faults_are_unreviewed_and_still_inherited(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.99.0")
    narrowed = {"claims": ["half_precision_forward"], "dtypes": ["float16"]}
    assert diagnose("torch", **narrowed)["counts"] == {"unreviewed": 1}
    assert diagnose(torch.nn.BatchNorm2d, **narrowed)["counts"] == {"inherited": 1}
