"""The base of the text generation workloads: prompts of an exact length, and questions with known answers."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from math import prod
from typing import Any, Self

from veribench.benchmarks.base.built_in import BuiltInHarness
from veribench.core.common.errors import Skip
from veribench.core.common.notices import WarningKind
from veribench.core.common.precision import shares
from veribench.core.harness import GenerationHarness, Validator
from veribench.core.schema import Ran, Spec
from veribench.utils.config import texts

ANSWER_TOKENS = 8
FLOAT_NAMES = {"f32": "fp32", "f16": "fp16"}


class TextHarness(GenerationHarness, BuiltInHarness):
    """The part of a text generation benchmark that is the same on every backend."""

    @property
    def requested_tokens(self) -> tuple[int, int]:
        return self.params["prompt_tokens"], self.params["max_tokens"]

    def context_tokens(self) -> int:
        """Return the context length for one sequence, with a margin, since a full context would end the reply early."""
        return 256 * (1 + (sum(self.requested_tokens) + ANSWER_TOKENS) // 256)

    def check_context(self, limit: int | None, needed: int | None = None) -> None:
        """Raise Skip if the prompt and the reply do not fit the model's context of `limit` tokens."""
        if limit and (needed or sum(self.requested_tokens)) > limit:
            raise Skip(f"the model's context holds {limit} tokens; lower --prompt_tokens or --max_tokens")

    def prompts(self, passage: Sequence[int]) -> list[list[int]]:
        """Return a different prompt for each row of the batch.

        Each keeps the passage's first token, which may be beginning-of-text.
        """
        length = self.requested_tokens[0] - 1
        starts = range(0, 7 * self.batch_size, 7)
        return [[passage[0], *itertools.islice(itertools.cycle(passage[1:]), s, s + length)] for s in starts]

    def reference_harness(self, reference: dict[str, Any] | None) -> Self | None:
        """Return a harness for the reference that `score_quality` was given, if that runs on the same backend."""
        spec = Spec.model_validate(reference["spec"]) if reference else None
        if not spec or (spec.framework, spec.use_case) != (self.spec.framework, self.spec.use_case):
            return None
        return type(self)(spec, self.args, reference)

    def scoring_identity(self) -> list[Any]:
        """Return what decides this model's logits when it is a reference, for the key of another cell's scores."""
        digests = [self.prepared.get(name) for name in ("weights_digest", "settings_digest")]
        return [*digests, self.spec.precision, self.spec.device, self.spec.weights]

    def check_answers(self, complete: Callable[[str], str], v: Validator) -> None:
        """Check that two of three questions are answered right.

        A small model may miss one, and shuffled weights get none.
        """
        answers = texts()["language"]["known_answers"]
        replies = {question: complete(question) for question in answers}
        right = sum(answers[question].lower() in reply.lower() for question, reply in replies.items())
        shown = "; ".join(f"{question}{reply[:30]!r}" for question, reply in replies.items())
        v.expect("known_answer", right >= 2, f"{right} of {len(answers)} right: {shown}")
        if right < len(answers):
            v.checks[-1].remark = f"missed {len(answers) - right} of {len(answers)} known answers"

    def warn_of_partial_offload(self, ran: Ran) -> Ran:
        """Warn if only a part of the model is on the GPU, and return `ran`."""
        on_cpu = (ran.device_shares or {}).get("cpu", 0)
        if 0 < on_cpu < 1:
            self.warnings.append(WarningKind.PARTIAL_OFFLOAD.message(f"{on_cpu:.0%} of the model stayed on the CPU"))
        return ran


def precision_from_tensors(tensors: Iterable[tuple[str, str, Sequence[int]]]) -> Ran:
    """Return a GGUF model's precision from each tensor's name, type and shape, since its file name may be wrong."""
    matrices = {name: (kind.lower(), prod(shape)) for name, kind, shape in tensors if len(shape) > 1}
    if "output.weight" in matrices:  # The embedding is then only looked up, never multiplied.
        matrices.pop("token_embd.weight", None)
    by_type: Counter[str] = Counter()
    for kind, elements in matrices.values():
        by_type[FLOAT_NAMES.get(kind, kind)] += elements
    type_shares = shares(dict(by_type))
    return Ran(precision=next(iter(type_shares or ()), None), precision_shares=type_shares, evidence="observed")
