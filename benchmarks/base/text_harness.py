"""What the text generators share: prompts of an exact length, and questions with known answers."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from math import prod

from veribench.benchmarks.base.built_in import BuiltIn
from veribench.core.common.errors import Skip
from veribench.core.common.notices import Caution
from veribench.core.common.precision import shares
from veribench.core.harness import GenerationHarness, Validator
from veribench.core.schema import Ran
from veribench.utils.config import texts

ANSWER_TOKENS = 8
FLOAT_NAMES = {"f32": "fp32", "f16": "fp16"}


class TextHarness(GenerationHarness, BuiltIn):
    @property
    def wanted_tokens(self) -> tuple[int, int]:
        return self.params["prompt_tokens"], self.params["max_tokens"]

    def context_tokens(self) -> int:
        """Room for one sequence. A full context would end the reply early."""
        return 256 * (1 + (sum(self.wanted_tokens) + ANSWER_TOKENS) // 256)

    def check_context(self, most: int | None, needed: int | None = None) -> None:
        """`most` is what the model was made for."""
        if most and (needed or sum(self.wanted_tokens)) > most:
            raise Skip(f"the model's context holds {most} tokens; lower --prompt_tokens or --max_tokens")

    def prompts(self, passage: Sequence[int]) -> list[list[int]]:
        """Distinct rows of the tokenized passage. Each keeps its first token, which may mark the beginning."""
        length = self.wanted_tokens[0] - 1
        starts = range(0, 7 * self.batch_size, 7)
        return [[passage[0], *itertools.islice(itertools.cycle(passage[1:]), s, s + length)] for s in starts]

    def check_answers(self, complete: Callable[[str], str], v: Validator) -> None:
        """Two right out of three: a small model may slip once, and shuffled weights get none."""
        answers = texts()["language"]["known_answers"]
        replies = {question: complete(question) for question in answers}
        right = sum(answers[question].lower() in reply.lower() for question, reply in replies.items())
        shown = "; ".join(f"{question}{reply[:30]!r}" for question, reply in replies.items())
        v.expect("known_answer", right >= 2, f"{right} of {len(answers)} right: {shown}")
        if right < len(answers):
            v.checks[-1].remark = f"missed {len(answers) - right} of {len(answers)} known answers"

    def note_offload(self, ran: Ran) -> Ran:
        on_cpu = (ran.device_shares or {}).get("cpu", 0)
        if 0 < on_cpu < 1:
            self.warnings.append(Caution.PARTIAL_OFFLOAD.saying(f"{on_cpu:.0%} of the model stayed on the CPU"))
        return ran


def tensor_types(tensors: Iterable[tuple[str, str, Sequence[int]]]) -> Ran:
    """The precision of a GGUF model, from each tensor's name, type and shape. Its file name may lie."""
    matrices = {name: (kind.lower(), prod(shape)) for name, kind, shape in tensors if len(shape) > 1}
    if "output.weight" in matrices:  # the embedding is then only looked up, never multiplied
        matrices.pop("token_embd.weight", None)
    by_type: Counter[str] = Counter()
    for kind, elements in matrices.values():
        by_type[FLOAT_NAMES.get(kind, kind)] += elements
    found = shares(dict(by_type))
    return Ran(precision=next(iter(found or ()), None), precision_shares=found, evidence="observed")
