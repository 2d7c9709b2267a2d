"""Transcribing a clip to its end, with Whisper or a CTC model."""

import contextlib
import wave
from functools import cached_property
from pathlib import Path
from typing import Any

from veribench.benchmarks.base.built_in import BuiltIn, model_info
from veribench.benchmarks.base.model_sources import describe_folder, model_folder
from veribench.benchmarks.export.pipelines import RANDOM_WEIGHTS, in_its_precision, loading_lines
from veribench.benchmarks.export.usage_code import Trial, run_afresh, whole
from veribench.benchmarks.models.hugging_face import load
from veribench.benchmarks.quality.passes import NO_ANSWER, RowWriter, Tell, counted_off, scores_on_the_data
from veribench.benchmarks.samples.drawn import samples_of
from veribench.benchmarks.samples.encoders import Unreadable, read_sound, resampled
from veribench.core.analysis.metrics.definitions import figure_for
from veribench.core.analysis.quality.text_matching import word_errors, words
from veribench.core.common.errors import Failure
from veribench.core.harness import Validator, build_base_parser, run_main
from veribench.core.schema import Figure, TimedInput
from veribench.core.schema.quality import DataSet
from veribench.core.schema.replies import Shipment
from veribench.core.schema.scores import Scores
from veribench.utils.models.downloads import reference_clip

import numpy as np
import torch
import transformers

# The smallest published models get a word or two wrong, and shuffled weights get them all wrong.
MOST_WORD_ERROR_PERCENT = 40
TOKENS_OF_THE_CLIP = 20  # what random weights are made to write, since they would never stop
WHOLE_CLIP = {"truncation": False, "padding": "longest", "return_attention_mask": True}
MOST_WORDS_CHANGED = 0.05  # between two runs of one model, since a GPU may round differently each time
ONLY_FOR_TRAINING = "masked_spec_embed"


def read_clip(rate: int) -> np.ndarray:
    with wave.open(str(reference_clip()[0])) as file:
        own_rate, samples = file.getframerate(), np.frombuffer(file.readframes(file.getnframes()), "<i2") / 2**15
    return resampled(samples, own_rate, rate)


class SpeechRecognition(BuiltIn):
    framework = "pytorch"
    use_case = "speech_recognition"
    default_model = "openai/whisper-tiny"
    min_samples = 3

    def prepare(self) -> dict[str, Any]:
        folder = model_folder(model_info(self.spec), self.spec, ("*processor_config.json", "tokenizer*"))
        return dict(describe_folder(folder, self.spec))

    @cached_property
    def _processor(self) -> Any:
        return transformers.AutoProcessor.from_pretrained(self.prepared["folder"])

    def load_model(self) -> Any:
        folder = self.prepared["folder"]
        self._generates = transformers.AutoConfig.from_pretrained(folder).is_encoder_decoder
        kind = transformers.AutoModelForSpeechSeq2Seq if self._generates else transformers.AutoModelForCTC
        model = load(kind, folder, self.spec, self.dtype, self.device, ONLY_FOR_TRAINING).eval()
        self._settings: dict[str, Any] = {"do_sample": False, "num_beams": 1}
        if self._generates and getattr(model.generation_config, "is_multilingual", False):
            self._settings |= {"language": "en", "task": "transcribe"}
        if self.spec.weights == "random":
            self._settings |= dict.fromkeys(["min_new_tokens", "max_new_tokens"], TOKENS_OF_THE_CLIP)
        return model

    def prepare_inputs(self) -> dict[str, torch.Tensor]:
        extractor = self._processor.feature_extractor
        clip = read_clip(extractor.sampling_rate)
        self._seconds = len(clip) / extractor.sampling_rate
        features = extractor([clip] * self.batch_size, sampling_rate=extractor.sampling_rate, return_tensors="pt")
        return self._on_device(features)

    def _on_device(self, features: Any) -> dict[str, torch.Tensor]:
        return {name: t.to(self.device, self.dtype if t.is_floating_point() else None) for name, t in features.items()}

    def run_step(self, model: Any, inputs: dict[str, torch.Tensor]) -> Any:
        return model.generate(**inputs, **self._settings) if self._generates else model(**inputs).logits.argmax(-1)

    def validate_result(self, model: Any, inputs: Any, output: Any, v: Validator) -> None:
        v.record("audio_seconds", self._seconds)
        if self._generates:
            v.record("generated_tokens", output.shape[1])
        if self.spec.weights == "random":
            start = {"decoder_input_ids": output[:, :1]} if self._generates else {}
            v.expect_finite("finite", model(**inputs, **start).logits)
            return
        # A CTC model's blanks are special tokens, and dropping them early would join its double letters.
        said, heard = reference_clip()[1], self._processor.batch_decode(output, skip_special_tokens=self._generates)
        errors, worst = max((word_errors(text, said), text) for text in heard)
        percent = 100 * errors / len(words(said))
        if not self.spec.data:  # or else the name means the user's clips
            v.record("word_error_percent", percent)
        v.record("disk_gb", self.prepared["disk_gb"])
        detail = f"{percent:.0f}% of the words of an English clip are wrong, at most {MOST_WORD_ERROR_PERCENT}% may be"
        v.expect("known_answer", percent <= MOST_WORD_ERROR_PERCENT, f"{detail}: {worst.strip()[:100]!r}")
        if self.prepared.get("known_answer_is_waived"):
            v.waive_known_answers()

    def ship(self, folder: Path) -> Shipment:
        """The card's lines must hear what scoring hears, also in a very short clip and in a long one."""
        if self.spec.weights == "random":
            return Shipment(notes=[RANDOM_WEIGHTS])
        runtime, model, rate = (
            self.runtime,
            self._model_for_any_language(),
            self._processor.feature_extractor.sampling_rate,
        )
        steps = in_its_precision(self.spec, self._transcribing_lines())
        lines = [
            *loading_lines(
                self.spec, "transformers", "AutoModelForSpeechSeq2Seq" if self._generates else "AutoModelForCTC"
            ),
            "processor = transformers.AutoProcessor.from_pretrained(SOURCE)",
            f"sound = torch.zeros({rate}).numpy()  # yours, in one channel at {rate} Hz",
            *steps,
            "print(text)",
        ]
        clips = self._clips_to_check()
        trials = [Trial({"sound": clip}, steps, "text") for clip in clips.values()]
        transcripts = run_afresh(whole(lines, self.spec, for_the_card=False), folder, trials)
        for (name, clip), heard in zip(clips.items(), transcripts, strict=True):
            with runtime.context():
                wanted = self._transcribe(model, clip)
            if word_errors(heard, wanted) > MOST_WORDS_CHANGED * len(words(wanted)):
                raise Failure(f"its lines hear {heard[:100]!r} in {name}, and transformers hears {wanted[:100]!r}")
        checked = f"The lines hear what transformers' processor and model hear in: {', '.join(clips)}."
        return Shipment(lines=whole(lines, self.spec, for_the_card=True), checked=[checked])

    def _transcribing_lines(self) -> list[str]:
        extractor = self._processor.feature_extractor
        settings = "".join(f", {name}={value!r}" for name, value in self._settings.items())
        lines, options = [], ""
        if window := getattr(extractor, "n_samples", None):
            lines = [
                f"is_long = len(sound) > {window}  # then it is heard a window at a time",
                f"whole_clip = {WHOLE_CLIP} if is_long else {{}}",
            ]
            options, settings = ", **whole_clip", f"{settings}, return_timestamps=is_long"
        call = f"model.generate(**features{settings})" if self._generates else "model(**features).logits.argmax(-1)"
        asked = f'sampling_rate={extractor.sampling_rate}, return_tensors="pt"{options}'
        return [
            *lines,
            f"features = processor.feature_extractor(sound, {asked}).to(model.device, model.dtype)",
            "with torch.inference_mode():",
            f"    tokens = {call}",
            f"text = processor.batch_decode(tokens, skip_special_tokens={self._generates})[0]",
        ]

    def _clips_to_check(self) -> dict[str, np.ndarray]:
        """The long clip has speech again after the model's window."""
        extractor = self._processor.feature_extractor
        clip, rate = read_clip(extractor.sampling_rate), extractor.sampling_rate
        long = np.concatenate([clip, np.zeros(max(0, getattr(extractor, "n_samples", 0) - len(clip)) + rate), clip])
        found = [clip[:rate], clip, long.astype(np.float32)]
        return {f"a clip of {len(each) / rate:.0f} s": each for each in found}

    def _model_for_any_language(self) -> Any:
        model = self.load_model()
        self._settings.pop("language", None)
        return model

    def score_quality(self, tell: Tell, files: list[str], reference: dict[str, Any] | None) -> Scores:
        return scores_on_the_data(self.spec, self.prepared, lambda data, file: self._transcripts(data, file, tell))

    def _transcripts(self, data: DataSet, file: Path, tell: Tell) -> Scores:
        runtime, model, samples = self.runtime, self._model_for_any_language(), samples_of(data)
        with file.open("wb") as opened, runtime.context():
            writer = RowWriter(opened, samples)
            for number in counted_off(data.samples, tell):
                row = samples.rows[number]
                with contextlib.suppress(Unreadable):
                    heard = self._transcribe(
                        model, read_sound(row.file or "", self._processor.feature_extractor.sampling_rate)
                    )
                    writer.write(number, NO_ANSWER if row.answer is None else np.array(row.answer), [np.array(heard)])
            return writer.finish(Scores(kind="speech"))

    def _transcribe(self, model: Any, clip: np.ndarray) -> str:
        extractor = self._processor.feature_extractor
        asked = {"sampling_rate": extractor.sampling_rate, "return_tensors": "pt"}
        if len(clip) > getattr(extractor, "n_samples", len(clip)):  # Whisper would drop all but its first 30 seconds
            features = extractor(clip, **WHOLE_CLIP, **asked)
            tokens = model.generate(**self._on_device(features), **self._settings, return_timestamps=True)
        else:
            tokens = self.run_step(model, self._on_device(extractor(clip, **asked)))
        return str(self._processor.batch_decode(tokens, skip_special_tokens=self._generates)[0])

    def figures(self) -> dict[str, Figure]:
        rate = figure_for("audio_seconds_per_sec", self.batch_size * self._seconds)
        return {
            "audio_seconds_per_sec": rate,
            "throughput": super().figures()["throughput"].model_copy(update={"gated": False}),
        }

    def timed_inputs(self, inputs: dict[str, torch.Tensor]) -> list[TimedInput]:
        return [
            TimedInput(name=name, shape=list(each.shape), shape_from="preprocessor", batch_axis=0, values_from="data")
            for name, each in inputs.items()
        ]


if __name__ == "__main__":
    run_main(SpeechRecognition, build_base_parser(__doc__))
