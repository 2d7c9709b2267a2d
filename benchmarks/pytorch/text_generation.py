"""Greedy text generation with a Hugging Face language model, with or without an encoder."""

import gc
import importlib.util
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

from veribench.benchmarks.base.built_in import model_info
from veribench.benchmarks.base.model_sources import describe_folder, model_folder
from veribench.benchmarks.base.text_harness import TextHarness
from veribench.benchmarks.export.pipelines import export_pipeline
from veribench.benchmarks.models.hugging_face import load_transformers_model
from veribench.benchmarks.pytorch import compiled_decoding, llm_quantization
from veribench.benchmarks.pytorch.llm_scoring import WindowScorer, logits_for, mean_loss, split_into_windows
from veribench.benchmarks.pytorch.llm_work import count_generation
from veribench.benchmarks.quality import perplexity
from veribench.benchmarks.quality.score_files import ProgressCallback, cached_dataset_scores
from veribench.core.common.errors import Skip
from veribench.core.common.notices import WarningKind
from veribench.core.harness import Generation, Validator, build_base_parser, run_main
from veribench.core.schema import Ran
from veribench.core.schema.profile import Work
from veribench.core.schema.quality import DataSet
from veribench.core.schema.replies import ExportReport
from veribench.core.schema.scores import Scores
from veribench.core.worker.generation_harness import TokenTimer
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
    TorchAoConfig,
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


class EventTokenTimer(TokenTimer):
    """Times tokens with CUDA events. The host waits for the device only before a request and after it."""

    def __init__(self) -> None:
        self._events: list[Any] = []
        torch.cuda.synchronize()
        self.tick()

    def tick(self) -> None:
        self._events.append(torch.cuda.Event(enable_timing=True))
        self._events[-1].record()

    @property
    def arrivals_ms(self) -> list[float]:
        start, *tokens = self._events
        self._events[-1].synchronize()
        return [start.elapsed_time(token) for token in tokens]


class TextGeneration(TextHarness):
    """Times the generation of a fixed number of tokens, and checks the model's perplexity on a built-in passage."""

    framework = "pytorch"
    default_model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    _graphs_before_timing = 0

    def prepare(self) -> dict[str, Any]:
        folder = model_folder(model_info(self.spec), self.spec, ("tokenizer*",))
        tokenizer = AutoTokenizer.from_pretrained(folder)
        passage, sources = (tokenizer(texts()["language"][name])["input_ids"] for name in ("passage", "sources"))
        facts = {"passage": passage, "sources": sources, "was_quantized": self.spec.precision_info.is_quantized}
        return {**describe_folder(folder, self.spec), **facts}

    @cached_property
    def _config(self) -> Any:
        return AutoConfig.from_pretrained(self.prepared["folder"])

    @property
    def _has_an_encoder(self) -> bool:
        config = self._config
        return bool(config.is_encoder_decoder and not "".join(config.architectures or []).endswith("CausalLM"))

    @property
    def _model_class(self) -> Any:
        return AutoModelForSeq2SeqLM if self._has_an_encoder else AutoModelForCausalLM

    @property
    def _vocabulary_size(self) -> int:
        return int(self._config.get_text_config().vocab_size)

    @property
    def _is_compiled(self) -> bool:
        return self.spec.variant == "compile"

    @cached_property
    def _quantization(self) -> llm_quantization.TorchAoSetting | None:
        return llm_quantization.torchao_setting(self.spec, self._model_class, self._config)

    def _load_weights(self) -> Any:
        """Return the model in the cell's precision. Stored weights are quantized as they load, to spare memory."""
        setting, folder = self._quantization, self.prepared["folder"]
        options = {"quantization_config": TorchAoConfig(setting.config())} if setting else {}
        model = load_transformers_model(self._model_class, folder, self.spec, self.dtype, self.device, **options)
        if setting:
            if self.spec.weights == "random":
                llm_quantization.quantize_in_place(model, setting)
            self.quantizes_while_loading = True
            self._converted_share = llm_quantization.converted_share(model)
        return model.eval()

    def load_model(self) -> Any:
        model = self._load_weights()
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

    def transform(self, model: Any, inputs: torch.Tensor) -> Any:
        if not self._is_compiled:
            return None
        compiled_decoding.turn_on(model, self.spec)
        with self.runtime.context():
            self.run_step(model, inputs)
        if not compiled_decoding.compiled_graph_count():
            raise Skip("transformers did not compile this model's decode step, so the figure would be for eager")
        return model

    def token_timer(self) -> TokenTimer:
        return EventTokenTimer() if self.spec.device_kind == "cuda" else super().token_timer()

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
        # A kernel may fall back to floating point for the few rows of a decode step, which a prefill would hide.
        prompts = inputs[:, :1] if self._quantization else inputs
        ran = self.runtime.observe(model, lambda: self._generate(model, prompts, 2))
        if self._quantization:
            llm_quantization.label_quantized(ran, self.spec, self._converted_share, self.warnings)
        return ran

    def count_work(self, model: Any, inputs: torch.Tensor) -> list[Work]:
        generate = partial(self._generate, model, inputs, 2)
        return count_generation(model, generate, self.spec.device_kind, self.batch_size, self.requested_tokens[1])

    def check(self, model: Any, inputs: torch.Tensor, output: Generation, v: Validator, final: bool) -> None:
        super().check(model, inputs, output, v, final)
        if self._quantization:
            v.metrics.pop("disk_gb", None)  # The file on disk is the original's.
        if not self._is_compiled:
            return
        graphs = compiled_decoding.compiled_graph_count()
        if final:
            new = graphs - self._graphs_before_timing
            v.expect("no_recompiling", not new, f"{new} graphs were compiled while it ran, {graphs} in all", "finite")
        self._graphs_before_timing = graphs
        replies = output.output[:, -self.requested_tokens[1] :]
        logits = torch.stack([self._reply_logits(model, *row) for row in zip(inputs, output.output, strict=True)])
        compiled_decoding.check_tokens(logits, replies, self.parity_bound(), v)

    def _reply_logits(self, model: Any, prompt: torch.Tensor, sequence: torch.Tensor) -> torch.Tensor:
        """Return the eager model's logits, without a cache, for each token of the reply that ends the sequence."""
        if self._has_an_encoder:
            logits = model(input_ids=prompt[None], decoder_input_ids=sequence[None, :-1], use_cache=False).logits[0]
        else:
            logits = logits_for(model, sequence, len(prompt))
        if (end_tokens := model.generation_config.eos_token_id) is not None:
            logits[:, end_tokens] = -torch.inf  # as it was while the reply was written
        return logits  # type: ignore[no-any-return]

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
        reply = output.output[-1]
        reply_perplexity = _exp(mean_loss(self._reply_logits(model, inputs[-1], reply), reply[1:]))
        v.expect_between("reply_perplexity", reply_perplexity, 1, MAX_PERPLEXITY)

    def export_model(self, folder: Path) -> ExportReport:
        usage = [
            *(compiled_decoding.export_lines(self.spec) if self._is_compiled else []),
            "tokenizer = transformers.AutoTokenizer.from_pretrained(SOURCE)",
            'prompt = tokenizer("Your own text", return_tensors="pt").to(model.device)',
            "print(tokenizer.decode(model.generate(**prompt, max_new_tokens=16, do_sample=False)[0]))",
        ]
        quantization = self._quantization.code() if self._quantization else None
        return export_pipeline(self.spec, "transformers", self._model_class.__name__, usage, folder, quantization)

    def score_quality(self, progress: ProgressCallback, files: list[str], reference: dict[str, Any] | None) -> Scores:
        original = self.reference_harness(reference)
        key = original and original.scoring_identity()
        return cached_dataset_scores(self.spec, self.prepared, partial(self._score, original, progress), key)

    def _score(self, original: Self | None, progress: ProgressCallback, data: DataSet, file: Path) -> Scores:
        """Return the perplexity on the data, and the divergence from `original` if that is given."""
        if self._has_an_encoder:
            return Scores(why_unscored="a model with an encoder has no perplexity on plain text")
        size, text = perplexity.window_tokens(self.requested_tokens[0]), perplexity.joined_text(data)
        try:
            windows = self._windows(text, size)
        except perplexity.TextTooShort:
            return perplexity.too_short_scores(data, size)
        logits = None
        if (
            original
            and original._vocabulary_size == self._vocabulary_size
            and original._windows(text, size).equal(windows)
        ):
            logits = perplexity.reference_logits(
                original.prepared, size, partial(original._save_logits, windows, progress)
            )
        runtime, model = self.runtime, self.load_model()
        call = None
        if self._is_compiled:
            call = torch.compile(model, **compiled_decoding.compile_options(self.spec))
        with runtime.context():
            losses, divergence = WindowScorer(model, windows, progress, call).score(logits)
        scores = perplexity.scores_from_losses(losses, size, data, file)
        if original:
            perplexity.add_divergence(scores, divergence if logits else None)
        return scores

    def _windows(self, text: str, size: int) -> torch.Tensor:
        return split_into_windows(AutoTokenizer.from_pretrained(self.prepared["folder"]), text, size)

    def _save_logits(self, windows: torch.Tensor, progress: ProgressCallback, file: Path) -> None:
        """Write this model's logits to the file, and free its memory for the model that is compared with it."""
        runtime, model = self.runtime, self.load_model()
        with runtime.context():
            WindowScorer(model, windows, progress).save_logits(file)
        del model
        gc.collect()
        runtime.reset_peak()


def _perplexity(model: Any, tokens: torch.Tensor, first: int) -> float:
    """Return the perplexity of the tokens from position `first` on, given those before them."""
    return _exp(mean_loss(logits_for(model, tokens, first), tokens[first:]))


def _exp(loss: float) -> float:
    """Return e to the power of the loss, or infinity where `math.exp` would raise."""
    return float(torch.tensor(loss).exp())


if __name__ == "__main__":
    run_main(TextGeneration, build_base_parser(__doc__))
