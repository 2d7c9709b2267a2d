"""Greedy text generation with a Hugging Face language model, with or without an encoder."""

import importlib.util
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from veribench.benchmarks.base.built_in import model_info
from veribench.benchmarks.base.model_sources import describe_folder, model_folder
from veribench.benchmarks.base.text_harness import TextHarness
from veribench.benchmarks.export.pipelines import export_pipeline
from veribench.benchmarks.models.hugging_face import load_transformers_model
from veribench.benchmarks.quality import perplexity
from veribench.benchmarks.quality.score_files import ProgressCallback, cached_dataset_scores, range_with_progress
from veribench.core.common.notices import WarningKind
from veribench.core.harness import Generation, Validator, build_base_parser, run_main
from veribench.core.schema import Ran
from veribench.core.schema.quality import DataSet
from veribench.core.schema.replies import ExportReport
from veribench.core.schema.scores import Scores
from veribench.utils.config import texts

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    GenerationConfig,
    StoppingCriteria,
    StoppingCriteriaList,
)

# Trained models score under 50 on the passage, and shuffled ones in the tens of thousands.
MAX_PERPLEXITY = 200
MIN_GAIN_FROM_SOURCE = 10  # how many times likelier a sentence must be after the encoder has read that sentence
ENCODER_DECODER_TOKENS = ("bos_token_id", "decoder_start_token_id", "forced_bos_token_id")
# For each kind of layer, the modules without which it falls back to slow code, and the package of each.
FAST_KERNELS = {
    "linear_attention": {"fla": "flash-linear-attention", "causal_conv1d": "causal-conv1d"},
    "mamba": {"mamba_ssm": "mamba-ssm", "causal_conv1d": "causal-conv1d"},
}


def missing_fast_kernels(config: Any) -> list[str]:
    """Return the packages that would speed up this model's layers and are not installed."""
    layers = " ".join([config.model_type, *(getattr(config.get_text_config(), "layer_types", None) or [])])
    wanted = {
        name: package for kind, needs in FAST_KERNELS.items() if kind in layers for name, package in needs.items()
    }
    return [package for name, package in wanted.items() if not importlib.util.find_spec(name)]


class _TokenTicker(StoppingCriteria):
    """A stopping criterion that never stops, and calls `tick` at each token.

    A streamer would not do: on MPS it gets each token one step late.
    """

    def __init__(self, tick: Callable[[], None], prompts: torch.Tensor) -> None:
        self._tick = tick
        self._is_finished = torch.zeros(len(prompts), dtype=torch.bool, device=prompts.device)

    def __call__(self, *_: Any, **__: Any) -> torch.Tensor:
        self._tick()
        return self._is_finished


class TextGeneration(TextHarness):
    """Times the generation of a fixed number of tokens, and checks the model's perplexity on a built-in passage."""

    framework = "pytorch"
    default_model = "HuggingFaceTB/SmolLM2-135M-Instruct"

    def prepare(self) -> dict[str, Any]:
        folder = model_folder(model_info(self.spec), self.spec, ("tokenizer*",))
        tokenizer = AutoTokenizer.from_pretrained(folder)
        passage, sources = (tokenizer(texts()["language"][name])["input_ids"] for name in ("passage", "sources"))
        return {**describe_folder(folder, self.spec), "passage": passage, "sources": sources}

    def load_model(self) -> Any:
        folder = self.prepared["folder"]
        self._has_an_encoder = _has_an_encoder(AutoConfig.from_pretrained(folder))
        model_class = AutoModelForSeq2SeqLM if self._has_an_encoder else AutoModelForCausalLM
        model = load_transformers_model(model_class, folder, self.spec, self.dtype, self.device).eval()
        max_positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        prompt, reply = self.requested_tokens
        self.check_context(max_positions, max(prompt, reply + 1) if self._has_an_encoder else None)
        if missing := missing_fast_kernels(model.config):
            detail = f"this model is faster on a GPU after `pip install {' '.join(missing)}`"
            self.warnings.append(WarningKind.SLOW_KERNELS.message(detail))
        # The model's own settings may sample or apply penalties, which is different work from greedy decoding.
        kept = ("eos_token_id", *(ENCODER_DECODER_TOKENS if self._has_an_encoder else ()))
        token_ids = {name: getattr(model.generation_config, name) for name in kept}
        model.generation_config = GenerationConfig(do_sample=False, pad_token_id=0, **token_ids)
        return model

    def prepare_inputs(self) -> torch.Tensor:
        return torch.tensor(self.prompts(self.prepared["passage"]), device=self.device)

    def run_step(self, model: Any, inputs: torch.Tensor) -> Generation:
        return self._generate(model, inputs, self.requested_tokens[1])

    def _generate(self, model: Any, prompts: torch.Tensor, count: int) -> Generation:
        """Generate exactly `count` tokens for each prompt, and note when each one arrives."""
        mask, timer = torch.ones_like(prompts), self.token_timer()
        ticks = StoppingCriteriaList([_TokenTicker(timer.tick, prompts)])
        tokens = model.generate(
            prompts, attention_mask=mask, min_new_tokens=count, max_new_tokens=count, stopping_criteria=ticks
        )
        return timer.generation(prompts.shape[1], tokens)

    def observe(self, model: Any, inputs: torch.Tensor) -> Ran:
        return self.runtime.observe(model, lambda: self._generate(model, inputs, 2))

    def validate_result(self, model: Any, inputs: torch.Tensor, output: Generation, v: Validator) -> None:
        if self._has_an_encoder:
            self._validate_with_an_encoder(model, inputs, output, v)
            return
        passage = _perplexity(model, torch.tensor(self.prepared["passage"], device=self.device), 1)
        if v.expect_finite("finite", passage) and self.spec.weights == "pretrained":
            if not self.spec.data:  # with --data, this metric is measured on the user's text
                v.record("perplexity", passage)
            v.record("disk_gb", self.prepared["disk_gb"])
            v.expect_between("perplexity", passage, 1, MAX_PERPLEXITY)
            # The reply is scored without the key-value cache, so a fault in the cache that was timed shows here.
            v.expect_between(
                "reply_perplexity", _perplexity(model, output.output[-1], inputs.shape[1]), 1, MAX_PERPLEXITY
            )

    def _validate_with_an_encoder(self, model: Any, inputs: torch.Tensor, output: Generation, v: Validator) -> None:
        """Check that the decoder depends on what the encoder read, and that the timed reply is plausible.

        Translators, summarisers and the like have no right answer in common, but each writes about what it has read.
        """
        sources = [torch.tensor([tokens], device=self.device) for tokens in self.prepared["sources"]]
        loss_after_itself, loss_after_another = (
            torch.stack(
                [model(input_ids=sources[n - shift], labels=target).loss.float() for n, target in enumerate(sources)]
            )
            for shift in (0, 1)
        )
        if not v.expect_finite("finite", [loss_after_itself, loss_after_another]) or self.spec.weights == "random":
            return
        v.record("disk_gb", self.prepared["disk_gb"])
        gain = (loss_after_another - loss_after_itself).min().exp().item()
        detail = (
            f"a sentence's tokens are {gain:.3g} times as likely after reading it as after another, "
            f"{MIN_GAIN_FROM_SOURCE} needed"
        )
        v.expect("follows_its_source", gain >= MIN_GAIN_FROM_SOURCE, detail)
        reply = output.output[-1:]
        logits = model(input_ids=inputs[-1:], decoder_input_ids=reply[:, :-1], use_cache=False).logits[0].float()
        logits[:, model.generation_config.eos_token_id] = -torch.inf  # as it was while the reply was written
        reply_perplexity = torch.nn.functional.cross_entropy(logits, reply[0, 1:]).exp().item()
        v.expect_between("reply_perplexity", reply_perplexity, 1, MAX_PERPLEXITY)

    def export_model(self, folder: Path) -> ExportReport:
        usage = [
            "tokenizer = transformers.AutoTokenizer.from_pretrained(SOURCE)",
            'prompt = tokenizer("Your own text", return_tensors="pt").to(model.device)',
            "print(tokenizer.decode(model.generate(**prompt, max_new_tokens=16, do_sample=False)[0]))",
        ]
        config = AutoConfig.from_pretrained(self.prepared["folder"])
        model_class = AutoModelForSeq2SeqLM if _has_an_encoder(config) else AutoModelForCausalLM
        return export_pipeline(self.spec, "transformers", model_class.__name__, usage, folder)

    def score_quality(self, progress: ProgressCallback, files: list[str], reference: dict[str, Any] | None) -> Scores:
        return cached_dataset_scores(
            self.spec, self.prepared, lambda data, file: self._perplexity_on(data, file, progress)
        )

    def _perplexity_on(self, data: DataSet, file: Path, progress: ProgressCallback) -> Scores:
        """Score the user's text in windows, of which the first half is only context."""
        runtime, model = self.runtime, self.load_model()
        if self._has_an_encoder:
            return Scores(why_unscored="a model with an encoder has no perplexity on plain text")
        tokenizer, size = AutoTokenizer.from_pretrained(self.prepared["folder"]), perplexity.WINDOW_TOKENS
        tokens = torch.tensor(
            tokenizer(perplexity.joined_text(data), split_special_tokens=True, verbose=False)["input_ids"]
        )
        if (count := len(tokens) // size) < perplexity.MIN_WINDOWS:
            raise perplexity.too_short_error(data)
        windows = tokens[: count * size].reshape(count, size).to(self.device)
        if tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id:
            windows[:, 0] = tokenizer.bos_token_id
        with runtime.context():
            losses = (
                math.log(_perplexity(model, windows[n], size // 2 + 1)) for n in range_with_progress(count, progress)
            )
            return perplexity.scores_from_losses(losses, data, file)


def _has_an_encoder(config: Any) -> bool:
    return bool(config.is_encoder_decoder and not "".join(config.architectures or []).endswith("CausalLM"))


def _perplexity(model: Any, tokens: torch.Tensor, first: int) -> float:
    """Return the perplexity of the tokens from position `first` on, given those before them."""
    logits = model(tokens[None], use_cache=False).logits[0, first - 1 : -1].float()
    return torch.nn.functional.cross_entropy(logits, tokens[first:]).exp().item()


if __name__ == "__main__":
    run_main(TextGeneration, build_base_parser(__doc__))
