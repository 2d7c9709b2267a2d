"""Speech recognition: transcribes a whole audio clip with Whisper or a CTC model."""

import contextlib
import wave
from functools import cached_property
from pathlib import Path
from typing import Any

from veribench.benchmarks.base.built_in import BuiltInHarness, model_info
from veribench.benchmarks.base.model_sources import describe_folder, model_folder
from veribench.benchmarks.export.pipelines import RANDOM_WEIGHTS_NOTE, loading_lines, with_autocast
from veribench.benchmarks.export.usage_code import UsageCheck, run_in_fresh_process, with_source_line
from veribench.benchmarks.models.hugging_face import load_transformers_model
from veribench.benchmarks.pytorch.timed_clips import MAX_SHARE_OF_WORDS_CHANGED, TimedClips, prepare_timed_clips
from veribench.benchmarks.quality.score_files import (
    NO_LABEL,
    ProgressCallback,
    RowWriter,
    cached_dataset_scores,
    range_with_progress,
)
from veribench.benchmarks.samples.batch_choice import figure_over_passes, work_of_batches
from veribench.benchmarks.samples.encoders import UnreadableSample, read_audio, resample_audio, time_input_pipeline
from veribench.benchmarks.samples.loading import load_samples
from veribench.core.analysis.metrics.definitions import figure_for
from veribench.core.analysis.quality.text_matching import normalized_words, word_errors
from veribench.core.common.errors import Failure
from veribench.core.harness import Validator, build_base_parser, run_main
from veribench.core.schema import Figure, TimedInput
from veribench.core.schema.quality import DataSet
from veribench.core.schema.replies import ExportReport
from veribench.core.schema.scores import Scores
from veribench.core.worker.passes import DataBatches
from veribench.utils.models.downloads import reference_clip

import numpy as np
import torch
import transformers

# The smallest published models get a word or two wrong, and shuffled weights get them all wrong.
MAX_WORD_ERROR_PERCENT = 40
RANDOM_WEIGHTS_TOKENS = 20  # a model with random weights generates this many, since it would never stop
WHOLE_CLIP = {"truncation": False, "padding": "longest", "return_attention_mask": True}
TRAINING_ONLY_WEIGHT = "masked_spec_embed"


def read_clip(rate: int) -> np.ndarray:
    """Return the built-in audio clip, resampled to `rate` Hz."""
    with wave.open(str(reference_clip()[0])) as file:
        file_rate, samples = file.getframerate(), np.frombuffer(file.readframes(file.getnframes()), "<i2") / 2**15
    return resample_audio(samples, file_rate, rate)


class SpeechRecognition(BuiltInHarness):
    """Times the model from audio features to tokens, and checks its transcript of the built-in clip."""

    framework = "pytorch"
    use_case = "speech_recognition"
    default_model = "openai/whisper-tiny"
    min_samples = 3
    _timed_clips: TimedClips | None = None

    def prepare(self) -> dict[str, Any]:
        folder = model_folder(model_info(self.spec), self.spec, ("*processor_config.json", "tokenizer*"))
        state = dict(describe_folder(folder, self.spec))
        return state | (
            prepare_timed_clips(self.spec, self.spec.data, folder) if self.spec.batching and self.spec.data else {}
        )

    @cached_property
    def _processor(self) -> Any:
        return transformers.AutoProcessor.from_pretrained(self.prepared["folder"])

    def load_model(self) -> Any:
        folder = self.prepared["folder"]
        self._generates = transformers.AutoConfig.from_pretrained(folder).is_encoder_decoder
        model_class = transformers.AutoModelForSpeechSeq2Seq if self._generates else transformers.AutoModelForCTC
        model = load_transformers_model(
            model_class, folder, self.spec, self.dtype, self.device, TRAINING_ONLY_WEIGHT
        ).eval()
        self._settings: dict[str, Any] = {"do_sample": False, "num_beams": 1}
        if self._generates and getattr(model.generation_config, "is_multilingual", False):
            self._settings |= {"language": "en", "task": "transcribe"}
        if self.spec.weights == "random":
            self._settings |= dict.fromkeys(["min_new_tokens", "max_new_tokens"], RANDOM_WEIGHTS_TOKENS)
        return model

    def prepare_inputs(self) -> dict[str, torch.Tensor]:
        extractor = self._processor.feature_extractor
        clip = read_clip(extractor.sampling_rate)
        self._seconds = len(clip) / extractor.sampling_rate
        features = extractor([clip] * self.batch_size, sampling_rate=extractor.sampling_rate, return_tensors="pt")
        return self._on_device(features)

    def _on_device(self, features: Any) -> dict[str, torch.Tensor]:
        return {name: t.to(self.device, self.dtype if t.is_floating_point() else None) for name, t in features.items()}

    def run_step(self, model: Any, inputs: dict[str, Any]) -> Any:
        return model.generate(**self._settings | inputs) if self._generates else model(**inputs).logits.argmax(-1)

    def data_batches(self, model: Any) -> DataBatches | None:
        if "timed_clips" in self.prepared and self.spec.data:
            rate, samples = self._processor.feature_extractor.sampling_rate, load_samples(self.spec.data)
            batches = [
                self._inputs_for([read_audio(samples.rows[number].file or "", rate) for number in numbers])
                for numbers in self.prepared["timed_clips"]
            ]
            self._timed_clips = TimedClips(
                batches, self.prepared["batch_choice"], lambda inputs: self.run_step(model, inputs), self._decode
            )
            self.metrics["padding_percent"] = self.prepared["batch_choice"]["padding_percent"]
        return self._timed_clips

    def _inputs_for(self, clips: list[np.ndarray]) -> dict[str, Any]:
        """Return the arguments of the model for a batch of the user's clips, padded by its own feature extractor."""
        extractor = self._processor.feature_extractor
        window, settings = getattr(extractor, "n_samples", None), dict[str, Any]()
        padding: dict[str, Any] = {} if window else {"padding": True}
        if window and max(map(len, clips)) > window:  # Whisper would drop all but the first 30 seconds
            padding, settings = WHOLE_CLIP, {"return_timestamps": True}
        if "language" in self._settings:  # Only the built-in clip is known to be English.
            settings["language"] = None
        features = extractor(clips, sampling_rate=extractor.sampling_rate, return_tensors="pt", **padding)
        return self._on_device(features) | settings

    def time_input_pipeline(self) -> dict[str, float]:
        if not self.spec.data:
            return {}
        rate, samples = self._processor.feature_extractor.sampling_rate, load_samples(self.spec.data)
        return time_input_pipeline(
            samples, self.batch_size, lambda number: read_audio(samples.rows[number].file or "", rate), self._inputs_for
        )

    def _decode(self, tokens: Any) -> list[str]:
        # A CTC model's blanks are special tokens, and dropping them early would join its double letters.
        return list(self._processor.batch_decode(tokens, skip_special_tokens=self._generates))

    def validate_result(self, model: Any, inputs: Any, output: Any, v: Validator) -> None:
        v.record("audio_seconds", self._timed_seconds / self.batch_size)
        if self._generates and not self._timed_clips:
            v.record("generated_tokens", output.shape[1])
        if self.spec.weights == "random":
            start = {"decoder_input_ids": output[:, :1]} if self._generates else {}
            v.expect_finite("finite", model(**inputs, **start).logits)
            return
        expected, transcripts = reference_clip()[1], self._decode(output)
        errors, worst = max((word_errors(text, expected), text) for text in transcripts)
        percent = 100 * errors / len(normalized_words(expected))
        if not self.spec.data:  # with --data, this metric is measured on the user's clips
            v.record("word_error_percent", percent)
        v.record("disk_gb", self.prepared["disk_gb"])
        detail = f"{percent:.0f}% of the words of an English clip are wrong, at most {MAX_WORD_ERROR_PERCENT}% may be"
        v.expect("known_answer", percent <= MAX_WORD_ERROR_PERCENT, f"{detail}: {worst.strip()[:100]!r}")
        if self.prepared.get("known_answer_is_waived"):
            v.waive_known_answers()

    def export_model(self, folder: Path) -> ExportReport:
        """Export code that transcribes audio. It must agree with scoring on a short, a usual and a long clip."""
        if self.spec.weights == "random":
            return ExportReport(notes=[RANDOM_WEIGHTS_NOTE])
        runtime, model = self.runtime, self._model_for_any_language()
        rate = self._processor.feature_extractor.sampling_rate
        steps = with_autocast(self.spec, self._transcribing_lines())
        lines = [
            *loading_lines(
                self.spec, "transformers", "AutoModelForSpeechSeq2Seq" if self._generates else "AutoModelForCTC"
            ),
            "processor = transformers.AutoProcessor.from_pretrained(SOURCE)",
            f"audio = torch.zeros({rate}).numpy()  # yours, in one channel at {rate} Hz",
            *steps,
            "print(text)",
        ]
        clips = self._clips_to_check()
        usage_checks = [UsageCheck({"audio": clip}, steps, "text") for clip in clips.values()]
        transcripts = run_in_fresh_process(
            with_source_line(lines, self.spec, for_model_card=False), folder, usage_checks
        )
        for (name, clip), transcript in zip(clips.items(), transcripts, strict=True):
            with runtime.context():
                expected = self._transcribe(model, clip)
            if word_errors(transcript, expected) > MAX_SHARE_OF_WORDS_CHANGED * len(normalized_words(expected)):
                raise Failure(
                    f"the exported code transcribes {name} as {transcript[:100]!r}, "
                    f"and transformers as {expected[:100]!r}"
                )
        checked = f"The code gives the same transcript as transformers for: {', '.join(clips)}."
        return ExportReport(lines=with_source_line(lines, self.spec, for_model_card=True), checked=[checked])

    def _transcribing_lines(self) -> list[str]:
        """Return the exported code that turns `audio` into `text`."""
        extractor = self._processor.feature_extractor
        settings = "".join(f", {name}={value!r}" for name, value in self._settings.items())
        lines, options = [], ""
        if window := getattr(extractor, "n_samples", None):
            lines = [
                f"is_long = len(audio) > {window}  # then it is transcribed a window at a time",
                f"whole_clip = {WHOLE_CLIP} if is_long else {{}}",
            ]
            options, settings = ", **whole_clip", f"{settings}, return_timestamps=is_long"
        call = f"model.generate(**features{settings})" if self._generates else "model(**features).logits.argmax(-1)"
        arguments = f'sampling_rate={extractor.sampling_rate}, return_tensors="pt"{options}'
        return [
            *lines,
            f"features = processor.feature_extractor(audio, {arguments}).to(model.device, model.dtype)",
            "with torch.inference_mode():",
            f"    tokens = {call}",
            f"text = processor.batch_decode(tokens, skip_special_tokens={self._generates})[0]",
        ]

    def _clips_to_check(self) -> dict[str, np.ndarray]:
        """Return a short, a usual and a long clip, by description. The long one has speech after the model's window."""
        extractor = self._processor.feature_extractor
        clip, rate = read_clip(extractor.sampling_rate), extractor.sampling_rate
        long = np.concatenate([clip, np.zeros(max(0, getattr(extractor, "n_samples", 0) - len(clip)) + rate), clip])
        clips = [clip[:rate], clip, long.astype(np.float32)]
        return {f"a clip of {len(audio) / rate:.0f} s": audio for audio in clips}

    def _model_for_any_language(self) -> Any:
        """Load the model, and let it detect the language. Only the built-in clip is known to be English."""
        model = self.load_model()
        self._settings.pop("language", None)
        return model

    def score_quality(self, progress: ProgressCallback, files: list[str], reference: dict[str, Any] | None) -> Scores:
        return cached_dataset_scores(
            self.spec, self.prepared, lambda data, file: self._score_transcripts(data, file, progress)
        )

    def _score_transcripts(self, data: DataSet, file: Path, progress: ProgressCallback) -> Scores:
        """Transcribe each of the user's clips, and write the transcripts to `file` beside the right answers."""
        runtime, model, samples = self.runtime, self._model_for_any_language(), load_samples(data)
        with file.open("wb") as opened, runtime.context():
            writer = RowWriter(opened, samples)
            for number in range_with_progress(data.samples, progress):
                row = samples.rows[number]
                with contextlib.suppress(UnreadableSample):
                    transcript = self._transcribe(
                        model, read_audio(row.file or "", self._processor.feature_extractor.sampling_rate)
                    )
                    writer.write(
                        number, NO_LABEL if row.answer is None else np.array(row.answer), [np.array(transcript)]
                    )
            return writer.finish(Scores(kind="speech"))

    def _transcribe(self, model: Any, clip: np.ndarray) -> str:
        return self._decode(self.run_step(model, self._inputs_for([clip])))[0]

    @property
    def _timed_seconds(self) -> float:
        """The seconds of audio in a timed batch, without its padding."""
        if not self._timed_clips:
            return self.batch_size * self._seconds
        return float(self.prepared["batch_choice"]["mean_real_size"] / self._processor.feature_extractor.sampling_rate)

    def figures(self) -> dict[str, Figure]:
        figure = figure_over_passes if self._timed_clips else figure_for
        return {
            "audio_seconds_per_sec": figure("audio_seconds_per_sec", self._timed_seconds),
            "throughput": figure("throughput", self.batch_size).model_copy(update={"gated": False}),
        }

    def workload(self, inputs: Any) -> Any:
        return (
            work_of_batches(self.spec, self.prepared["batch_choice"]) if self._timed_clips else super().workload(inputs)
        )

    def timed_inputs(self, inputs: dict[str, torch.Tensor]) -> list[TimedInput]:
        if self._timed_clips:
            return self._timed_clips.describe()
        return [
            TimedInput(name=name, shape=list(tensor.shape), shape_from="preprocessor", batch_axis=0, values_from="data")
            for name, tensor in inputs.items()
        ]


if __name__ == "__main__":
    run_main(SpeechRecognition, build_base_parser(__doc__))
