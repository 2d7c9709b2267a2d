"""Transcribing a clip to its end, with Whisper or a CTC model."""

import contextlib
import wave
from functools import cached_property
from pathlib import Path
from typing import Any

from veribench.benchmarks.built_in import BuiltIn, model_info
from veribench.benchmarks.scoring.encoders import Unreadable, read_sound, resampled
from veribench.benchmarks.scoring.passes import NO_ANSWER, RowWriter, Tell, counted_off, scores_on_the_data
from veribench.benchmarks.scoring.samples import samples_of
from veribench.benchmarks.shipping.pipelines import rebuilt
from veribench.benchmarks.tasks.hugging_face import load
from veribench.benchmarks.tasks.sources import describe_folder, model_folder
from veribench.core.analysis.definitions import figure_for
from veribench.core.analysis.word_errors import word_errors
from veribench.core.harness import Validator, build_base_parser, run_main
from veribench.core.quality import DataSet
from veribench.core.schema import Figure, TimedInput
from veribench.core.scores import Scores
from veribench.core.shipment import Shipment
from veribench.core.spelling import words
from veribench.utils.catalog.downloads import reference_clip

import numpy as np
import torch
import transformers

# The smallest published models get a word or two wrong, and shuffled weights get them all wrong.
MOST_WORD_ERROR_PERCENT = 40
TOKENS_OF_THE_CLIP = 20  # what random weights are made to write, since they would never stop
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
        generates = transformers.AutoConfig.from_pretrained(self.prepared["folder"]).is_encoder_decoder
        rate = self._processor.feature_extractor.sampling_rate
        using = [
            "processor = transformers.AutoProcessor.from_pretrained(SOURCE)",
            f"sound = torch.zeros({rate}).numpy()  # yours, in one channel at {rate} Hz",
            f'features = processor.feature_extractor(sound, sampling_rate={rate}, return_tensors="pt")',
            "features = features.to(model.device, model.dtype)",
            f"tokens = {'model.generate(**features)' if generates else 'model(**features).logits.argmax(-1)'}",
            f"print(processor.batch_decode(tokens, skip_special_tokens={generates})[0])",
        ]
        return rebuilt(
            self.spec, "transformers", "AutoModelForSpeechSeq2Seq" if generates else "AutoModelForCTC", using, folder
        )

    def score_quality(self, tell: Tell, files: list[str], reference: dict[str, Any] | None) -> Scores:
        return scores_on_the_data(self.spec, self.prepared, lambda data, file: self._transcripts(data, file, tell))

    def _transcripts(self, data: DataSet, file: Path, tell: Tell) -> Scores:
        runtime, model, samples = self.runtime, self.load_model(), samples_of(data)
        self._settings.pop("language", None)  # the user's clips may be in any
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
            features = extractor(clip, truncation=False, padding="longest", return_attention_mask=True, **asked)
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
