"""Puts a load of requests on a llama-server that Veribench starts, with a slot for each concurrent user."""

import math
from typing import Any

from veribench.benchmarks.llamacpp import drafting
from veribench.benchmarks.llamacpp.text_generation import DEFAULT_BATCH, MAX_REPEATED_REPLIES, LlamaCppGeneration
from veribench.benchmarks.serving.answer_checks import ANSWER_TOKENS_AFTER_REASONING
from veribench.benchmarks.serving.managed import ManagedServing
from veribench.benchmarks.serving.prompts import Prompt
from veribench.benchmarks.serving.stream import Endpoint, Reply
from veribench.benchmarks.serving.traffic import Traffic
from veribench.core.harness import Validator, build_base_parser, run_main

SLOT_WINDOW_S = 8  # With --rate, the server gets a slot for each request that arrives in this time.
MIN_SLOTS, MAX_SLOTS = 4, 64
TEMPLATE_TOKENS = 128


class _ServerForLoad(LlamaCppGeneration):
    """Starts llama-server with the settings that it would have in production."""

    tokens_per_request: int | None = None  # It is unknown for the user's own prompts.

    def batching_flags(self) -> dict[str, Any]:
        """Let the server batch as it does by default, unless that would limit the micro-batch."""
        return {"--batch-size": self._micro_batch} if self._micro_batch > DEFAULT_BATCH else {}

    def check_context(self, limit: int | None, needed: int | None = None) -> None:
        """Check the real length of a request, since this harness's own lengths include a margin."""
        if self.tokens_per_request:
            super().check_context(limit, self.tokens_per_request)


class LlamaCppServing(ManagedServing):
    """Measures llama-server under a load of concurrent requests."""

    framework = "llamacpp"
    default_model = LlamaCppGeneration.default_model

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._history = drafting.ReplyHistory()
        self._is_repeat: list[bool] = []  # for each reply, if the server drafts
        self._drafts = (0, 0)  # the tokens accepted and drafted during the load

    @property
    def _slots(self) -> int:
        if slots := self.params.get("slots"):
            return int(slots)
        if self.spec.rate:
            return min(MAX_SLOTS, max(MIN_SLOTS, math.ceil(self.spec.rate * SLOT_WINDOW_S)))
        return self.spec.concurrency or 1

    def new_manager(self) -> LlamaCppGeneration:
        prompt = self.params["prompt_tokens"]
        if self.user_prompts:  # On average, a token has at least two bytes.
            longest = max(len(text.encode()) for text in self.user_prompts) // 2
            prompt = longest + self.params.get("shared_prefix_tokens", 0) + TEMPLATE_TOKENS
        reply = max(self.params["max_tokens"], ANSWER_TOKENS_AFTER_REASONING + TEMPLATE_TOKENS - prompt)
        params = self.spec.params | {"prompt_tokens": prompt + prompt // 10, "max_tokens": reply}
        manager = _ServerForLoad(
            self.spec.model_copy(update={"batch_size": self._slots, "params": params}), self.args, self.prepared
        )
        if not self.user_prompts:
            manager.tokens_per_request = self.params["prompt_tokens"] + self.params["max_tokens"]
        return manager

    def connect(self) -> Endpoint:
        self.client = self.manager.load_model()
        return Endpoint(f"{self.client.url}/v1", self.spec.model, self.client.headers)

    async def _send(self, prompt: Prompt, due: float) -> Reply:
        reply = await super()._send(prompt, due)
        if self.manager.is_drafting:
            self._is_repeat.append(self._history.add(reply.text))
        return reply

    def send_load(self) -> Traffic:
        logged_before = len(self.manager.server_log())
        self._is_repeat.clear()
        traffic = super().send_load()
        self._drafts = drafting.drafts_in_log(self.manager.server_log()[logged_before:])
        return traffic

    def check(self, model: Endpoint, inputs: None, output: Any, v: Validator, final: bool) -> None:
        super().check(model, inputs, output, v, final)
        if final and self._drafts[0] and drafting.may_copy_replies(self.manager.server_log()):
            repeats, count = sum(self._is_repeat), len(self._is_repeat)
            detail = f"{repeats} of {count} replies repeat earlier ones"
            passed = repeats <= MAX_REPEATED_REPLIES * count
            advice = "" if passed else ", so their drafts may be copies. Give --data with more varied prompts"
            v.expect("distinct_replies", passed, detail + advice, "finite")

    def drafting_metrics(self) -> dict[str, float] | None:
        return drafting.acceptance_metrics(*self._drafts, self.warnings) if self.manager.is_drafting else None


if __name__ == "__main__":
    run_main(LlamaCppServing, build_base_parser(__doc__))
