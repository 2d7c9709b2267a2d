"""Greedy text generation on an Ollama server, timed by the server."""

import itertools
import string
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

from veribench.benchmarks.ollama.api import models_at, not_pulled, pulled_models, server_url
from veribench.benchmarks.ollama.inspection import what_runs
from veribench.benchmarks.serving.client import Client, is_local, remote_warning
from veribench.benchmarks.text import ANSWER_TOKENS, TextHarness
from veribench.core.errors import Failure, Skip
from veribench.core.harness import Generation, Validator, build_base_parser, run_main
from veribench.core.notices import Caution, Fault
from veribench.core.schema import Ran
from veribench.core.scores import Scores
from veribench.core.shipment import Shipment
from veribench.utils.options.shell import join

GREEDY = {"temperature": 0, "top_k": 1, "repeat_penalty": 1, "presence_penalty": 0, "seed": 0, "stop": []}


class OllamaGeneration(TextHarness):
    framework = "ollama"
    served = True
    default_model = "llama3.1:8b"
    may_stop_early = True
    uses_foreign_server = True
    _loaded_by_us = False

    @cached_property
    def _client(self) -> Client:
        return Client("Ollama", server_url(), self.spec.timeout_s)

    def prepare(self) -> dict[str, Any]:
        name = self.spec.source
        if name.lower() not in (pulled := pulled_models()):
            if not self.spec.pull:
                raise Skip(not_pulled(name, pulled))
            try:
                list(self._client.stream("/api/pull", {"model": name}))
            except Failure as error:
                raise Skip(f"{name} could not be pulled: {error}") from error
            pulled = pulled_models()
        return {"weights_digest": pulled[name.lower()]["digest"][:16], "disk_gb": pulled[name.lower()]["size"] / 1e9}

    def attach(self) -> Client:
        """Notes whether the server holds the model already, so that `close` leaves it as it was."""
        pulled = models_at(self._client, "/api/tags").get(self.spec.source.lower(), {})
        if pulled.get("digest", "")[:16] != self.weights_digest:
            detail = f"{self.spec.source} was replaced or removed on the server during the run. Start a new run"
            raise Failure(Fault.MODEL_CHANGED.saying(detail))
        self._first_letters = itertools.cycle(string.ascii_letters)
        self._loaded_by_us = self._in_memory() is None
        self.warnings += remote_warning(self._client.url)
        if not self._loaded_by_us:
            detail = "the server held the model, so load_s may not cover loading"
            self.warnings.append(Caution.ALREADY_LOADED.saying(detail))
        return self._client

    def load_model(self) -> None:
        self.attach().json("/api/generate", self._request("", 1) | {"stream": False})

    def prepare_inputs(self) -> str:
        """All but the prompt's first token. With no route for tokenizing, its length is found by trying."""
        wanted = self.wanted_tokens[0]
        numbers, filler = max(1, wanted // 6), 0
        for _ in range(8):
            # The end of a sequence cannot be ignored, but a model that is counting does not stop.
            rest = " a" * filler + "".join(f" {number}," for number in range(1, numbers + 1))
            count = self._complete(self._fresh(rest), 1)["prompt_eval_count"]
            if count == wanted:
                return rest
            filler += wanted - count
            if filler < 0:
                numbers, filler = numbers // 2, 0
        raise Skip(f"no prompt of exactly {wanted} tokens was found for this tokenizer; try another --prompt_tokens")

    def run_step(self, model: None, inputs: str) -> Generation:
        timer, text = self.token_timer(), list[str]()
        for event in self._client.stream("/api/generate", self._request(self._fresh(inputs), self.wanted_tokens[1])):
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
        self, tell: Callable[[int, int], None], files: list[str], reference: dict[str, Any] | None
    ) -> Scores:
        return Scores(
            why_not="Ollama gives no likelihoods for a prompt, so it has no perplexity; score its GGUF file instead"
        )

    def ship(self, folder: Path) -> Shipment:
        return Shipment(lines=[join(["ollama", "run", self.spec.source])], language="sh")

    def observe(self, model: None, inputs: str) -> Ran:
        shown = self._client.json("/api/show", {"model": self.spec.source})
        if parameters := (shown.get("model_info") or {}).get("general.parameter_count"):
            self.metrics["parameters"] = parameters
        gpu = "gpu" if self.spec.device in ("auto", "cpu") else self.spec.device_kind
        return self.note_offload(what_runs(self._client, self.spec.source, gpu, shown))

    def memory(self, host_growth_gb: float) -> dict[str, float]:
        held = self._in_memory() or {}
        names = {"server_memory_gb": "size", "server_device_memory_gb": "size_vram"}
        return {ours: held[theirs] / 1e9 for ours, theirs in names.items() if held.get(theirs)}

    def close(self) -> None:
        if self._loaded_by_us:
            self._client.request("/api/generate", {"model": self.spec.source, "keep_alive": 0})

    def _fresh(self, rest: str) -> str:
        """A new first token, without which the server would reuse the prompt and not say so."""
        return next(self._first_letters) + rest

    def _in_memory(self) -> dict[str, Any] | None:
        return models_at(self._client, "/api/ps").get(self.spec.source.lower())

    def _complete(self, prompt: str, tokens: int) -> dict[str, Any]:
        reply = self._client.json("/api/generate", self._request(prompt, tokens) | {"stream": False})
        if "prompt_eval_count" not in reply:
            raise Failure(f"Ollama's reply has no token counts: {str(reply)[:100]}")
        return reply

    def _request(self, prompt: str, tokens: int) -> dict[str, Any]:
        options = GREEDY | {"num_predict": tokens, "num_ctx": self.context_tokens()}
        if self.spec.threads or is_local(self._client.url):
            options["num_thread"] = self.threads
        if (layers := 0 if self.spec.device == "cpu" else self.params.get("gpu_layers")) is not None:
            options["num_gpu"] = layers
        return {"model": self.spec.source, "prompt": prompt, "raw": True, "truncate": False, "options": options}


if __name__ == "__main__":
    run_main(OllamaGeneration, build_base_parser(__doc__))
