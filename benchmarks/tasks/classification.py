"""Image classification: the top class of the reference photo must be its animal."""

from typing import Any

from veribench.benchmarks.tasks.image_models import CLASSIFIERS, Classifier
from veribench.benchmarks.tasks.photo import photo_state, views
from veribench.benchmarks.tasks.state import Arrays, State
from veribench.benchmarks.tasks.task import Rerun, Task
from veribench.core.harness import Validator
from veribench.utils.config import ModelInfo

import numpy as np


class Classification(Task):
    def fetch(self, model: ModelInfo) -> State:
        return CLASSIFIERS[model.loader](self.spec, {}).fetch(model) | photo_state(self.spec.downloads)

    def build(self) -> Any:
        return self._classifier().build()

    def make_inputs(self, module: Any, rows: int) -> tuple[Arrays, State]:
        pixels = self._classifier().preprocess(module, views(self.state["photo"]["path"], rows))
        labels = [label.partition(",")[0].replace("_", " ") for label in self._classifier().labels(module)]
        return {"pixels": np.stack([row.numpy() for row in pixels])}, {"labels": labels}

    def check(self, outputs: list[np.ndarray], v: Validator, rerun: Rerun) -> None:
        photo, labels = self.state["photo"], self.state["labels"]
        right = [label for label in labels if label.lower() in [*photo["imagenet_names"], photo["animal"]]]
        if right:  # a classifier of other things, such as food, is judged by parity alone
            top = int(outputs[0][0].argmax())
            detail = f"{photo['name']}: top-1 is {labels[top]} (class {top}), expected {' or '.join(right)}"
            v.expect("known_answer", labels[top] in right, detail)

    def _classifier(self) -> Classifier:
        return CLASSIFIERS[self.state["loader"]](self.spec, self.state)
