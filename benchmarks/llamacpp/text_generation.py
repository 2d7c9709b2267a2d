"""Times greedy text generation on a llama-server that Veribench starts. A batch is that many parallel sequences."""

import contextlib
import re
import shutil
from pathlib import Path
from typing import Any

from veribench.benchmarks.base.text_harness import ANSWER_TOKENS, TextHarness
from veribench.benchmarks.llamacpp.backend import find_server
from veribench.benchmarks.llamacpp.inspection import WeightSizes, describe_gguf, gguf_shards, weight_placement
from veribench.benchmarks.llamacpp.perplexity import PROGRAM, find_perplexity_program, window_losses
from veribench.benchmarks.llamacpp.server import ignored_variables, start_server
from veribench.benchmarks.quality.perplexity import scores_from_losses
from veribench.benchmarks.quality.score_files import ProgressCallback, cached_scores
from veribench.benchmarks.serving.client import Client
from veribench.benchmarks.serving.server_process import ServerProcess
from veribench.core.common.cache import file_digest
from veribench.core.common.errors import Failure, Skip
from veribench.core.common.formatting import pluralize
from veribench.core.common.notices import WarningKind
from veribench.core.harness import Generation, Validator, build_base_parser, run_main
from veribench.core.schema import Ran
from veribench.core.schema.replies import ExportReport
from veribench.core.schema.scores import NEEDS_DATA_MESSAGE, Scores
from veribench.utils.config import texts
from veribench.utils.options.script_args import join_words

GREEDY = {"temperature": 0, "top_k": 1, "repeat_penalty": 1, "cache_prompt": False, "ignore_eos": True}


class LlamaCppGeneration(TextHarness):
    """Measures prefill and decoding on llama-server, by the server's own timings."""

    framework = "llamacpp"
    served = True
    default_model = "model.gguf"
    _server: ServerProcess | None = None

    def prepare(self) -> dict[str, Any]:
        self.prepared = describe_gguf(Path(self.spec.source)) | {"program": [find_server(self.spec)]}
        self.check_context(self.prepared["context_tokens"])
        # Newer builds log where the weights went only at verbosity 4, at which older ones log every token.
        # Their --help is the same, so a trial start shows which this one is.
        with contextlib.closing(self):
            self.load_model()
            if not weight_placement(self._log())[0]:
                self.prepared["program"] += ["--verbosity", "4"]
        return self.prepared

    def load_model(self) -> Client:
        # The context size is shared between all the slots.
        flags = {"--parallel": self.batch_size, "--ctx-size": self.batch_size * self.context_tokens()}
        command = [*self.prepared["program"], *_as_arguments(flags | self.batching_flags()), *self._model_flags()]
        try:
            self._server, self._client = start_server(command, self.spec.timeout_s)
        except Failure as error:
            if seen := re.search(r"main_gpu: \d+ \(available devices: (\d+)", str(error)):
                advice = "Install a build of llama.cpp for your GPU, or leave out --device"
                raise Skip(
                    f"llama-server sees {pluralize(int(seen[1]), 'GPU')}, so it has no {self.spec.device}. {advice}"
                ) from None
            raise
        return self._client

    def batching_flags(self) -> dict[str, Any]:
        """Return flags under which all the sequences finish their prefill before any of them decodes."""
        return {"--batch-size": max(2048, self.batch_size * self.requested_tokens[0])}

    def _model_flags(self) -> list[str]:
        flags: dict[str, Any] = {"--model": self.spec.source, "--threads": self.threads}
        if self.spec.device == "cpu":
            flags |= {"--device": "none", "--gpu-layers": 0}
        elif "gpu_layers" in self.params:
            flags["--gpu-layers"] = self.params["gpu_layers"]
        if self.spec.device not in ("cpu", "auto"):
            flags |= {"--split-mode": "none", "--main-gpu": self.spec.device_index}
        return _as_arguments(flags)

    def score_quality(self, progress: ProgressCallback, files: list[str], reference: dict[str, Any] | None) -> Scores:
        if not (data := self.spec.data):
            return Scores(why_unscored=NEEDS_DATA_MESSAGE)
        if not (program := find_perplexity_program(self.prepared["program"][0])):
            return Scores(why_unscored=f"scoring needs {PROGRAM}, which is not beside llama-server")
        command, key = [program, *self._model_flags()], [self.weights_digest, file_digest(Path(program))]
        return cached_scores(
            self.spec, key, lambda file: scores_from_losses(window_losses(command, data, progress), data, file)
        )

    def export_model(self, folder: Path) -> ExportReport:
        source = Path(self.spec.source)
        for part in gguf_shards(source):
            shutil.copyfile(part, folder / part.name)
        self.spec = self.spec.model_copy(update={"source": str(folder / source.name)})
        client, v = self.load_model(), Validator()
        self.validate_result(client, None, self.run_step(client, self.prepare_inputs()), v)
        if not (answers := v.checks[0]).passed:
            raise Failure(f"the copy is wrong: {answers.detail}")
        self.spec = self.spec.model_copy(update={"source": source.name})
        command = join_words(["llama-server", *self._model_flags(), "--parallel", str(self.batch_size)])
        return ExportReport(
            lines=[command], language="sh", checked=["A new server loads the copy, which gives the known answers."]
        )

    def prepare_inputs(self) -> list[list[int]]:
        passage = {"content": texts()["language"]["passage"], "add_special": True}
        return self.prompts(self._client.json("/tokenize", passage)["tokens"])

    def run_step(self, model: Client, inputs: list[list[int]]) -> Generation:
        timer, text, timings = self.token_timer(), [], []
        request = GREEDY | {"prompt": inputs, "n_predict": self.requested_tokens[1], "stream": True}
        for event in model.stream("/completion", request):
            if event.get("stop"):
                timings.append(event["timings"])
            elif event.get("index", 0) == 0:
                timer.tick()
                text.append(event.get("content", ""))
        if len(timings) != len(inputs):
            raise Failure(f"llama-server finished {len(timings)} of {len(inputs)} sequences")
        # The server's predicted_per_second divides N tokens by N-1 steps. Decoding begins once the last
        # sequence has its first token, and that one has the shortest predicted_ms.
        decode_ms = min(timing["predicted_ms"] for timing in timings)
        count, gaps = min(timing["predicted_n"] for timing in timings), timer.gaps_ms
        return Generation(
            prompt_tokens=min(timing["prompt_n"] + timing.get("cache_n", 0) for timing in timings),
            generated_tokens=count,
            ttft_ms=max(timing["prompt_ms"] + timing["predicted_ms"] for timing in timings) - decode_ms,
            decode_ms=decode_ms,
            gaps_ms=gaps if len(gaps) == count - 1 else [],
            cached_tokens=max(timing.get("cache_n", 0) for timing in timings),
            output="".join(text),
        )

    def validate_result(self, model: Client, inputs: Any, output: Generation, v: Validator) -> None:
        def complete(question: str) -> str:
            return str(
                model.json("/completion", GREEDY | {"prompt": question, "n_predict": ANSWER_TOKENS}).get("content")
            )

        self.check_answers(complete, v)
        for name in ("parameters", "disk_gb"):
            v.record(name, self.prepared[name])

    def observe(self, model: Client, inputs: Any) -> Ran:
        ran = Ran.model_validate(self.prepared["ran"])
        ran.server = f"llama.cpp {model.json('/props').get('build_info')}"
        ran.device_shares = weight_placement(self._log(), WeightSizes(*self.prepared["weights"]))[0]
        ran.device = next(iter(ran.device_shares or ()), None)
        if threads := re.search(r"system_info: n_threads = (\d+)", self._log()):
            ran.threads = int(threads[1])
        if ignored := ignored_variables():
            detail = f"{', '.join(ignored)} did not reach llama-server, since the cell's id would not show it"
            self.warnings.append(WarningKind.IGNORED_SETTINGS.message(detail))
        if not ran.device:
            self.warnings.append(
                WarningKind.UNKNOWN_DEVICE.message("this build's log does not say where the model went")
            )
        return self.warn_of_partial_offload(ran)

    def memory(self, host_growth_gb: float) -> dict[str, float]:
        assert self._server
        sizes_gb = {
            "server_memory_gb": self._server.peak_memory_gb(),
            "server_device_memory_gb": weight_placement(self._log())[1],
        }
        return {name: size for name, size in sizes_gb.items() if size}

    def close(self) -> None:
        if self._server:
            self._server.stop()

    def _log(self) -> str:
        assert self._server
        return self._server.log.read_text(errors="replace")


def _as_arguments(flags: dict[str, Any]) -> list[str]:
    return [str(word) for flag in flags.items() for word in flag]


if __name__ == "__main__":
    run_main(LlamaCppGeneration, build_base_parser(__doc__))
