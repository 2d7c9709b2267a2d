"""The training harness, with a toy model and a real classifier."""

from veribench.core.harness import TrainingHarness

import pytest
import torch

from helpers import BRIEF, check, hub_model, measure_here


class Regression(TrainingHarness):
    rate = 0.05

    def load_model(self):
        model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Dropout(0.5), torch.nn.Linear(32, 1))
        self.optimizer = torch.optim.SGD(model.parameters(), lr=self.rate)
        return model.to(self.device, self.dtype)

    def prepare_inputs(self):
        return torch.randn(16, 8)

    def run_step(self, model, inputs):
        return self.optimize(self.optimizer, lambda: (model(inputs) - 3).square().mean())


@pytest.mark.parametrize(("precision", "label"), [("fp32", "fp32"), ("bf16", "amp_bf16"), ("fp16", "amp_fp16")])
def test_half_precision_means_fp32_weights_under_autocast(precision, label):
    result = measure_here(Regression, precision=precision)
    assert (result.status, result.ran.precision) == ("PASS", label)
    assert result.metrics["weights_gb"] == pytest.approx(result.metrics["parameters"] * 4e-9)


@pytest.mark.parametrize(("rate", "failed"), [(0, "loss_falls"), (1e20, "loss_is_finite")])
def test_a_model_that_does_not_learn_fails(rate, failed):
    result = measure_here(type("Broken", (Regression,), {"rate": rate}))
    assert result.reason.startswith(f"check failed: {failed}")


@pytest.mark.model
def test_a_classifier_trains(bench):
    hub_model("timm/resnet18.a1_in1k")
    (result,) = bench("--mode", "training", "--model", "resnet18", "--device", "cpu", *BRIEF).passed()
    assert (result["mode"], result["batch_size"], check(result, "loss_falls")["passed"]) == ("training", 4, True)
