"""Times greedy text generation on a llama-server that Veribench starts. A batch is that many parallel sequences."""

import contextlib
import re
import shutil
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

from veribench.benchmarks.base.gguf_work import GgufSizes
from veribench.benchmarks.base.text_harness import ANSWER_TOKENS, TextHarness
from veribench.benchmarks.llamacpp import drafting
from veribench.benchmarks.llamacpp.arguments import model_arguments, scoring_arguments, server_arguments
from veribench.benchmarks.llamacpp.backend import find_server
from veribench.benchmarks.llamacpp.inspection import (
    WeightSizes,
    describe_gguf,
    gguf_shards,
    settings_in_log,
    weight_placement,
    without_draft_model,
)
from veribench.benchmarks.llamacpp.perplexity import PROGRAM, PerplexityRun, known_flags
from veribench.benchmarks.llamacpp.quantization import exported_name, quantized_file
from veribench.benchmarks.llamacpp.server import find_program, ignored_variables, start_server
from veribench.benchmarks.quality import perplexity
from veribench.benchmarks.quality.score_files import ProgressCallback, cached_dataset_scores
from veribench.benchmarks.serving.client import Client
from veribench.benchmarks.serving.prompts import random_words
from veribench.benchmarks.serving.server_process import UNSUPPORTED_CACHE, ServerProcess
from veribench.core.common.cache import content_digest, file_digest
from veribench.core.common.errors import Failure, Skip
from veribench.core.common.formatting import pluralize
from veribench.core.common.notices import WarningKind
from veribench.core.harness import Generation, Validator, build_base_parser, run_main
from veribench.core.schema import Ran, Spec
from veribench.core.schema.profile import Work
from veribench.core.schema.quality import DataSet
from veribench.core.schema.replies import ExportReport
from veribench.core.schema.scores import NEEDS_DATA_MESSAGE, Scores
from veribench.core.worker.loop import Sample
from veribench.utils.config import texts
from veribench.utils.models.user_files import files_in_server_args, files_in_word
from veribench.utils.options.script_args import join_words

GREEDY = {"temperature": 0, "top_k": 1, "repeat_penalty": 1, "cache_prompt": False, "ignore_eos": True}
DEFAULT_BATCH = 2048  # llama-server's own. Its micro-batch is never larger than its batch.
INVITATION_TOKENS = 16  # the end of a random prompt, which asks for a story
MAX_DRAWS = 10
MAX_REPEATED_REPLIES = 0.1  # as a share of a batch or of a load


class Reply(NamedTuple):
    """What the server wrote for one batch."""

    texts: list[str]
    accepted_tokens: int  # of those that were drafted
    drafted_tokens: int


class LlamaCppGeneration(TextHarness):
    """Measures prefill and decoding on llama-server, by the server's own timings."""

    framework = "llamacpp"
    served = True
    default_model = "model.gguf"
    is_drafting = False
    _server: ServerProcess | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._replies = drafting.ReplyHistory()
        self._prompts_drawn = 0
        self._accepted_tokens = self._drafted_tokens = 0

    def prepare(self) -> dict[str, Any]:
        file, server = Path(self.spec.source), find_server(self.spec)
        original = describe_gguf(file)
        self.check_context(original["context_tokens"])
        if is_quantized := self.spec.precision_info.is_gguf:
            file = quantized_file(file, original, self.spec.precision, server)
        # A quantized copy keeps the original's digest, by which the cells of one model are ranked together.
        self.prepared = describe_gguf(file) | {
            "weights_digest": original["weights_digest"],
            "settings_digest": content_digest([file, *files_in_server_args(self.spec)]),
            "file": str(file),
            "was_quantized": is_quantized,
            "program": [server],
        }
        # Newer builds log where the weights went only at verbosity 4, at which older ones log every token.
        # Their --help is the same, so a trial start shows which this one is.
        with contextlib.closing(self):
            self.load_model()
            if not weight_placement(self.server_log())[0]:
                self.prepared["program"] += ["--verbosity", "4"]
        return self.prepared

    def load_model(self) -> Client:
        command = [*self.prepared["program"], *self._server_arguments(self.prepared["file"])]
        try:
            self._server, self._client = start_server(command, self.spec.timeout_s)
        except Failure as error:
            if seen := re.search(r"main_gpu: \d+ \(available devices: (\d+)", str(error)):
                advice = "Install a build of llama.cpp for your GPU, or leave out --device"
                raise Skip(
                    f"llama-server sees {pluralize(int(seen[1]), 'GPU')}, so it has no {self.spec.device}. {advice}"
                ) from None
            if cause := UNSUPPORTED_CACHE.search(str(error)):
                raise Skip(f"llama-server cannot give this model that key-value cache: {cause[0]}") from None
            raise
        self.is_drafting = drafting.is_drafting(self.server_log())
        return self._client

    def batching_flags(self) -> dict[str, Any]:
        """Return flags under which all the sequences finish their prefill before any of them decodes."""
        return {"--batch-size": max(DEFAULT_BATCH, self.batch_size * self.requested_tokens[0], self._micro_batch)}

    @property
    def _micro_batch(self) -> int:
        return self.spec.micro_batch or 0

    def _server_arguments(self, file: str) -> list[str]:
        # The context size is shared between all the slots.
        sizes = {"--parallel": self.batch_size, "--ctx-size": self.batch_size * self.context_tokens()}
        return model_arguments(self.spec, file, self.threads) + server_arguments(
            self.spec, sizes | self.batching_flags()
        )

    def score_quality(self, progress: ProgressCallback, files: list[str], reference: dict[str, Any] | None) -> Scores:
        program = find_program(PROGRAM, self.prepared["program"][0])
        if not program:
            why_unscored = f"scoring needs {PROGRAM}, which is not beside llama-server"
            return Scores(why_unscored=why_unscored if self.spec.data else NEEDS_DATA_MESSAGE)
        original = self.reference_harness(reference)
        key = [file_digest(Path(program)), original and original.scoring_identity()]
        return cached_dataset_scores(self.spec, self.prepared, partial(self._score, program, original, progress), key)

    def _score(
        self, program: str, original: Self | None, progress: ProgressCallback, data: DataSet, file: Path
    ) -> Scores:
        """Return the perplexity on the data, and the divergence from `original` if that is given."""
        prompt_tokens, text = self.requested_tokens[0], perplexity.joined_text(data)
        window = perplexity.window_tokens(prompt_tokens)
        run = self._perplexity_run(program, text, window, progress)
        try:
            scores = perplexity.scores_from_losses(run.window_losses(), window, data, file)
        except perplexity.TextTooShort:
            return perplexity.too_short_scores(data, window)
        if window < prompt_tokens and (self.spec.kv_cache != "f16" or self.spec.server_args):
            scores.why_not_kept = (
                f"its settings were scored at {window:,} tokens, and may lose more at its prompt's length"
            )
        if original and original.prepared["vocabulary_digest"] != self.prepared["vocabulary_digest"]:
            perplexity.add_divergence(scores, None)
        elif original:
            windows = perplexity.windows_with_logits(window, self.prepared["vocabulary_size"])
            save = partial(original._perplexity_run(program, text, window, progress).save_logits, max_windows=windows)
            logits = perplexity.reference_logits(original.prepared, window, save)
            perplexity.add_divergence(scores, run.divergence_from(logits))
        return scores

    def _perplexity_run(self, program: str, text: str, window: int, progress: ProgressCallback) -> PerplexityRun:
        command = [program, *model_arguments(self.spec, self.prepared["file"], self.threads)]
        if self.spec.server_args:
            command += scoring_arguments(self.spec, known_flags(program))
        return PerplexityRun(command, text, window, self.spec.micro_batch, progress)

    def export_model(self, folder: Path) -> ExportReport:
        file = Path(self.prepared["file"])
        if self.prepared["was_quantized"]:
            name = exported_name(Path(self.spec.source), self.spec.precision)
            shutil.copyfile(file, folder / name)
        else:
            name = file.name
            for part in gguf_shards(file):
                shutil.copyfile(part, folder / part.name)
        self.prepared["file"] = str(folder / name)
        client, v = self.load_model(), Validator()
        self.validate_result(client, None, self.run_step(client, self.prepare_inputs()), v)
        if not (answers := v.checks[0]).passed:
            raise Failure(f"the copy is wrong: {answers.detail}")
        arguments = model_arguments(self.spec, name, self.threads) + server_arguments(
            self.spec, {"--parallel": self.batch_size} | (self.batching_flags() if self._micro_batch else {})
        )
        others = ", ".join(other.name for other in files_in_server_args(self.spec))
        return ExportReport(
            lines=[join_words(["llama-server", *map(_with_file_names, arguments)])],
            language="sh",
            notes=[f"Copy your {others} into this folder too, since the command reads it."] if others else [],
            checked=["A new server loads the copy, which gives the known answers."],
        )

    def prepare_inputs(self) -> list[list[int]]:
        return self.prompts(self._tokenize(texts()["language"]["passage"]))

    def _tokenize(self, text: str) -> list[int]:
        return list(self._client.json("/tokenize", {"content": text, "add_special": True})["tokens"])

    def sample(self, model: Client, inputs: list[list[int]]) -> Sample:
        """Time one request. With drafting it gets new prompts, and is drawn again if a reply repeats an earlier one."""
        if not self.is_drafting:
            return super().sample(model, inputs)
        for _ in range(MAX_DRAWS):
            sample = super().sample(model, [self._new_prompt() for _ in inputs])
            reply: Reply = sample[1].output
            repeats = [self._replies.add(text) for text in reply.texts]
            if sum(repeats) <= MAX_REPEATED_REPLIES * len(repeats):
                self._accepted_tokens += reply.accepted_tokens
                self._drafted_tokens += reply.drafted_tokens
                return sample
        raise Failure(
            f"{MAX_DRAWS} new prompts in a row got replies that repeat earlier ones, so drafts would be copies"
        )

    def _new_prompt(self) -> list[int]:
        """Return random words and the opening of a story. Each round has a sequence of its own, in every run."""
        self._prompts_drawn += 1
        length, seed = self.requested_tokens[0], self.round_number * 10**6 + self._prompts_drawn
        tokens = self._tokenize(random_words(length, seed) + texts()["serving"]["invitation"])
        ending = min(length // 2, INVITATION_TOKENS)
        return tokens[: length - ending] + tokens[len(tokens) - ending :]

    def run_step(self, model: Client, inputs: list[list[int]]) -> Generation:
        timer, replies, timings = self.token_timer(), [""] * len(inputs), []
        request = GREEDY | {"prompt": inputs, "n_predict": self.requested_tokens[1], "stream": True}
        for event in model.stream("/completion", request):
            if event.get("stop"):
                timings.append(event["timings"])
                continue
            if (sequence := event.get("index", 0)) == 0:
                timer.tick()
            replies[sequence] += event.get("content", "")
        if len(timings) != len(inputs):
            raise Failure(f"llama-server finished {len(timings)} of {len(inputs)} sequences")
        # The server's predicted_per_second divides N tokens by N-1 steps. Decoding begins once the last
        # sequence has its first token, and that one has the shortest predicted_ms.
        decode_ms = min(timing["predicted_ms"] for timing in timings)
        total_ms = max(timing["prompt_ms"] + timing["predicted_ms"] for timing in timings)
        if self.is_drafting:  # The sequences then end at different times, and the batch ends with the last one.
            decode_ms = total_ms - max(timing["prompt_ms"] for timing in timings)
        count, gaps = min(timing["predicted_n"] for timing in timings), timer.gaps_ms
        accepted, drafted = (sum(timing.get(name, 0) for timing in timings) for name in ("draft_n_accepted", "draft_n"))
        return Generation(
            prompt_tokens=min(timing["prompt_n"] + timing.get("cache_n", 0) for timing in timings),
            generated_tokens=count,
            ttft_ms=total_ms - decode_ms,
            decode_ms=decode_ms,
            gaps_ms=gaps if len(gaps) == count - 1 else [],
            cached_tokens=max(timing.get("cache_n", 0) for timing in timings),
            output=Reply(replies, accepted, drafted),
        )

    def drafting_metrics(self) -> dict[str, float] | None:
        if not self.is_drafting:
            return None
        return drafting.acceptance_metrics(self._accepted_tokens, self._drafted_tokens, self.warnings)

    def validate_result(self, model: Client, inputs: Any, output: Generation, v: Validator) -> None:
        def complete(question: str) -> str:
            return str(
                model.json("/completion", GREEDY | {"prompt": question, "n_predict": ANSWER_TOKENS}).get("content")
            )

        self.check_answers(complete, v)
        for name in ("parameters", "disk_gb"):
            v.record(name, self.prepared[name])

    def observe(self, model: Client, inputs: Any) -> Ran:
        log = without_draft_model(self.server_log())
        ran = Ran.model_validate(self.prepared["ran"] | settings_in_log(log))
        self._check_settings(ran)
        ran.server = f"llama.cpp {model.json('/props').get('build_info')}"
        ran.device_shares = weight_placement(log, WeightSizes(*self.prepared["weights"]))[0]
        ran.device = next(iter(ran.device_shares or ()), None)
        if threads := re.search(r"system_info: n_threads = (\d+)", log):
            ran.threads = int(threads[1])
        if ignored := ignored_variables():
            detail = f"{', '.join(ignored)} did not reach llama-server, since the cell's id would not show it"
            self.warnings.append(WarningKind.IGNORED_SETTINGS.message(detail))
        if not ran.device:
            self.warnings.append(
                WarningKind.UNKNOWN_DEVICE.message("this build's log does not say where the model went")
            )
        self._ran = ran
        return self.warn_of_partial_offload(ran)

    def count_work(self, model: Client, inputs: Any) -> list[Work]:
        # With drafting, one step reads the weights for an unknown number of tokens, and a draft model works too.
        if not self.prepared["sizes"] or self.is_drafting:
            return []
        return GgufSizes(**self.prepared["sizes"]).work(self._ran, self.batch_size, *self.requested_tokens)

    def _check_settings(self, ran: Ran) -> None:
        """Raise Skip if the server overruled a setting of the cell. Warn of one that it limited or does not log."""
        for name in ("kv_cache", "flash_attention", "micro_batch"):
            asked, used = getattr(self.spec, name), getattr(ran, name)
            if asked in (used, Spec.model_fields[name].default):
                continue
            if used is None:
                self.warnings.append(WarningKind.UNVERIFIED_LABEL.message(f"the log does not confirm {name}={asked}"))
            elif name == "micro_batch":
                detail = f"the server cut the micro-batch from {asked} to {used}, the size of its context or its batch"
                self.warnings.append(WarningKind.IGNORED_SETTINGS.message(detail))
            else:
                raise Skip(f"llama-server cannot run this model with --{name} {asked}, and used {used}")

    def workload(self, inputs: Any) -> Any:
        return [*super().workload(inputs), *(["random prompts"] if self.is_drafting else [])]

    def memory(self, host_growth_gb: float) -> dict[str, float]:
        assert self._server
        sizes_gb = {
            "server_memory_gb": self._server.peak_memory_gb(),
            "server_device_memory_gb": weight_placement(self.server_log())[1],
        }
        return {name: size for name, size in sizes_gb.items() if size}

    def close(self) -> None:
        if self._server:
            self._server.stop()

    def server_log(self) -> str:
        """Return all that the running server has logged."""
        assert self._server
        return self._server.log.read_text(errors="replace")


def _with_file_names(argument: str) -> str:
    """Return the argument with each file that it names reduced to its name, for a command in the export's folder."""
    for file in files_in_word(argument):
        argument = argument.replace(file, Path(file).name)
    return argument


if __name__ == "__main__":
    run_main(LlamaCppGeneration, build_base_parser(__doc__))
