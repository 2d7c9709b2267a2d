"""Times greedy text generation on an Ollama server, by the server's own timings."""

import itertools
import random
import secrets
import string
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

from veribench.benchmarks.base.gguf_work import GgufSizes
from veribench.benchmarks.base.text_harness import ANSWER_TOKENS, TextHarness
from veribench.benchmarks.ollama.api import connect, listed_name, models_at, not_pulled_message, pulled_models
from veribench.benchmarks.ollama.inspection import context_tokens, default_draft_tokens, describe_loaded_model
from veribench.benchmarks.serving.client import Client, is_local, remote_warning
from veribench.benchmarks.serving.gpu_numbering import CUDA, HIP, visible_gpus
from veribench.core.common.errors import Failure, Skip, did_you_mean
from veribench.core.common.notices import Fault, WarningKind
from veribench.core.harness import Generation, Validator, build_base_parser, run_main
from veribench.core.schema import Ran
from veribench.core.schema.profile import Work
from veribench.core.schema.replies import ExportReport
from veribench.core.schema.scores import Scores
from veribench.utils.options.script_args import join_words

GREEDY = {"temperature": 0, "top_k": 1, "repeat_penalty": 1, "presence_penalty": 0, "seed": 0, "stop": []}
# A prompt opens with random letters, one token each, and then counts upwards.
MAX_OPENING_LETTERS = 8  # These make 5e13 different openings.
MIN_SAFE_LETTERS = 4  # These make 7 million.
MIN_COUNTING_TOKENS = 4  # The tokens of "1," and a beginning-of-text token.


class OllamaGeneration(TextHarness):
    """Measures prefill and decoding of one sequence on Ollama."""

    framework = "ollama"
    served = True
    default_model = "llama3.1:8b"
    may_stop_early = True
    uses_external_server = True
    _loaded_by_us = False
    _draft_tokens: int | None = None
    _sizes: GgufSizes | None = None

    @cached_property
    def _client(self) -> Client:
        return connect(self.spec.timeout_s)

    def prepare(self) -> dict[str, Any]:
        name, listed = self.spec.source, listed_name(self.spec.source)
        if listed not in (pulled := pulled_models()):
            if not self.spec.pull:
                raise Skip(not_pulled_message(name, pulled))
            try:
                list(self._client.stream("/api/pull", {"model": name}))
            except Failure as error:
                raise Skip(f"{name} could not be pulled: {error}") from error
            if listed not in (pulled := pulled_models()):
                raise Skip(f"{name} was pulled, but the server does not list it.{did_you_mean(listed, pulled)}")
        description = self._client.json("/api/show", {"model": name})
        if not (self.spec.is_load_test and self.spec.data):  # The user's prompts have their own lengths.
            self.check_context(context_tokens(description))
        if self.params.get("draft_tokens") and default_draft_tokens(description) is None:
            raise Skip(f"{name} has no draft model, so --draft_tokens would do nothing")
        return {"weights_digest": pulled[listed]["digest"][:16], "disk_gb": pulled[listed]["size"] / 1e9}

    def attach(self) -> Client:
        """Return the client, and note whether the model is loaded, so that `close` leaves the server as it was."""
        pulled = models_at(self._client, "/api/tags").get(listed_name(self.spec.source), {})
        if pulled.get("digest", "")[:16] != self.weights_digest:
            detail = f"{self.spec.source} was replaced or removed on the server during the run. Start a new run"
            raise Failure(Fault.MODEL_CHANGED.message(detail))
        self._first_letters = itertools.cycle(random.SystemRandom().sample(string.ascii_letters, 52))
        self._loaded_by_us = self._loaded_model() is None
        self.warnings += remote_warning(self._client.url)
        if not self._loaded_by_us:
            detail = "the server held the model, so load_s may not cover loading"
            self.warnings.append(WarningKind.ALREADY_LOADED.message(detail))
        return self._client

    def load_model(self) -> None:
        self.attach().json("/api/generate", self._request("", 1) | {"stream": False})

    def prepare_inputs(self) -> str:
        """Return the prompt without its random opening.

        Ollama has no route for tokenizing, so the length is found by trial.
        """
        wanted = self.requested_tokens[0]
        if self._opening_letters < MIN_SAFE_LETTERS:
            safe = MIN_SAFE_LETTERS + MIN_COUNTING_TOKENS
            detail = f"so short a prompt may come again, and shorten the prefill. Give --prompt_tokens {safe} or more"
            self.warnings.append(WarningKind.PROMPTS_REUSED.message(detail))
        numbers, filler = max(1, (wanted - self._opening_letters) // 6), 0
        for _ in range(8):
            # Ollama cannot ignore end-of-text, but a model that is counting does not stop.
            rest = " a" * filler + "".join(f" {number}," for number in range(1, numbers + 1))
            count = self._complete(self._with_random_opening(rest), 1)["prompt_eval_count"]
            if count == wanted:
                return rest
            filler += wanted - count
            if filler < 0:
                numbers, filler = numbers // 2, 0
        raise Skip(f"no prompt of exactly {wanted} tokens was found for this tokenizer; try another --prompt_tokens")

    def run_step(self, model: None, inputs: str) -> Generation:
        timer, text = self.token_timer(), list[str]()
        for event in self._client.stream(
            "/api/generate", self._request(self._with_random_opening(inputs), self.requested_tokens[1])
        ):
            if event.get("done"):
                # Fields that are zero are left out. eval_duration spans the steps after the first token.
                count, gaps = event.get("eval_count", 0), timer.gaps_ms
                prefill_ms, decode_ms = (event.get(name, 0) / 1e6 for name in ("prompt_eval_duration", "eval_duration"))
                one_token_each = len(gaps) == count - 1
                return Generation(
                    event.get("prompt_eval_count", 0),
                    count,
                    prefill_ms,
                    decode_ms,
                    gaps if one_token_each else [],
                    output="".join(text),
                )
            timer.tick()
            text.append(event.get("response", ""))
        raise Failure("Ollama ended its reply before it was done")

    def validate_result(self, model: None, inputs: str, output: Generation, v: Validator) -> None:
        self.check_answers(lambda question: self._complete(question, ANSWER_TOKENS).get("response", ""), v)
        v.expect("has_text", output.output.strip(), f"the timed reply begins {output.output[:40]!r}", "finite")
        v.record("disk_gb", self.prepared["disk_gb"])

    def score_quality(
        self, progress: Callable[[int, int], None], files: list[str], reference: dict[str, Any] | None
    ) -> Scores:
        return Scores(
            why_unscored="Ollama gives no likelihoods for a prompt, so it has no perplexity; "
            "score its GGUF file instead"
        )

    def export_model(self, folder: Path) -> ExportReport:
        return ExportReport(lines=[join_words(["ollama", "run", self.spec.source])], language="sh")

    def observe(self, model: None, inputs: str) -> Ran:
        description = self._client.json("/api/show", {"model": self.spec.source})
        if parameters := (description.get("model_info") or {}).get("general.parameter_count"):
            self.metrics["parameters"] = parameters
        gpu = "gpu" if self.spec.device in ("auto", "cpu") else self.spec.device_kind
        ran = describe_loaded_model(self._client, self.spec.source, gpu, description)
        ran.draft_tokens = self._draft_tokens = self._note_drafting(description)
        tensors = [(tensor["name"], tensor["type"], tensor["shape"]) for tensor in description.get("tensors") or []]
        self._ran, self._sizes = ran, GgufSizes.of(tensors, description.get("model_info") or {})
        return self.warn_of_partial_offload(ran)

    def count_work(self, model: None, inputs: str) -> list[Work]:
        if not self._sizes or self._draft_tokens:
            return []
        return self._sizes.work(self._ran, 1, self.requested_tokens[0], round(self.metrics["generated_tokens"]))

    def _note_drafting(self, description: dict[str, Any]) -> int | None:
        """Return how many tokens are drafted in speculative decoding, and warn where that affects the figures."""
        if (default_tokens := default_draft_tokens(description)) is None:
            return None
        if (description.get("details") or {}).get("format") == "safetensors":
            tokens, detail = None, "Ollama's MLX runner cannot be told to stop, and a counting prompt may flatter it"
        elif self.spec.is_load_test:  # OpenAI's protocol has no field for it.
            tokens, detail = default_tokens, "it is on, as the model sets it" if default_tokens else ""
        elif tokens := self.params.get("draft_tokens", 0):
            detail = "the prompt counts upwards, which is easier to guess than real text"
        else:
            detail = (
                f"it was turned off; --draft_tokens {default_tokens} measures the model as it runs by itself"
                if default_tokens
                else ""
            )
        if detail:
            self.warnings.append(WarningKind.SPECULATIVE.message(detail))
        return tokens

    def workload(self, inputs: str) -> Any:
        drafting = [] if self._draft_tokens is None else [self._draft_tokens]
        return [*super().workload(inputs), *drafting]

    def external_server_gpu_gb(self) -> float | None:
        return self.memory(0).get("server_device_memory_gb")

    def memory(self, host_growth_gb: float) -> dict[str, float]:
        loaded = self._loaded_model() or {}
        names = {"server_memory_gb": "size", "server_device_memory_gb": "size_vram"}
        return {metric: loaded[field] / 1e9 for metric, field in names.items() if loaded.get(field)}

    def close(self) -> None:
        if self._loaded_by_us:
            self._client.request("/api/generate", {"model": self.spec.source, "keep_alive": 0})

    @property
    def _opening_letters(self) -> int:
        return max(1, min(MAX_OPENING_LETTERS, self.requested_tokens[0] - MIN_COUNTING_TOKENS))

    def _with_random_opening(self, rest: str) -> str:
        """Return the prompt after random letters, since the server silently reuses any prefix that it has seen."""
        others = (secrets.choice(string.ascii_letters) for _ in range(self._opening_letters - 1))
        return " ".join([next(self._first_letters), *others]) + rest

    def _loaded_model(self) -> dict[str, Any] | None:
        return models_at(self._client, "/api/ps").get(listed_name(self.spec.source))

    def _complete(self, prompt: str, tokens: int) -> dict[str, Any]:
        reply = self._client.json("/api/generate", self._request(prompt, tokens) | {"stream": False})
        if "prompt_eval_count" not in reply:
            raise Failure(f"Ollama's reply has no token counts: {str(reply)[:100]}")
        return reply

    def _request(self, prompt: str, tokens: int) -> dict[str, Any]:
        options = GREEDY | {"num_predict": tokens, "num_ctx": self.context_tokens()}
        options["draft_num_predict"] = self.params.get("draft_tokens", 0)
        # If some GPUs are hidden from us, our number for one is not the server's, so the server chooses.
        if self.spec.device_kind == "cuda" and visible_gpus(CUDA) is None and visible_gpus(HIP) is None:
            options["main_gpu"] = self.spec.device_index
        if self.spec.threads or is_local(self._client.url):
            options["num_thread"] = self.threads
        if (layers := 0 if self.spec.device == "cpu" else self.params.get("gpu_layers")) is not None:
            options["num_gpu"] = layers
        return {"model": self.spec.source, "prompt": prompt, "raw": True, "truncate": False, "options": options}


if __name__ == "__main__":
    run_main(OllamaGeneration, build_base_parser(__doc__))
