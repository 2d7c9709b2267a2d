"""Reads a model's tokenizer settings, and tokenizes texts to an exact length for timing."""

import inspect
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from veribench.benchmarks.base.model_sources import settings_digest
from veribench.benchmarks.base.state import Arrays, TextSettings
from veribench.core.common.cache import cached_folder, package_versions
from veribench.core.common.errors import Skip
from veribench.utils.inputs.data_inputs import TOKENS

import numpy as np

# sentence-transformers keeps the length and the case in the first, and the prompt and the activation in the second.
SENTENCE_SETTINGS = ("sentence_bert_config.json", "config_sentence_transformers.json")
NO_LIMIT = 10**9  # transformers writes 1e30 for a tokenizer that has none
# These number their positions from just past the padding token's id, so their first positions are never used.
OFFSET_POSITIONS = ("roberta", "camembert", "mpnet", "longformer")


def read_settings_file(file: Path) -> dict[str, Any]:
    """Return the settings in a JSON file, or an empty dict if there is no such file."""
    return dict(json.loads(file.read_bytes())) if file.is_file() else {}


def text_settings(folder: Path, as_sentence_model: bool = True) -> TextSettings:
    """Return everything that decides the model's tokens. It is cached, since transformers is slow to import.

    With `as_sentence_model`, the files of sentence-transformers count too.
    """

    def save(target: Path) -> None:
        (target / "text.json").write_text(json.dumps(_read_settings(folder, as_sentence_model)), "utf-8")

    key = [settings_digest(folder), as_sentence_model, package_versions("transformers")]
    settings: TextSettings = json.loads((cached_folder("text", key, save) / "text.json").read_bytes())
    return settings


def _read_settings(folder: Path, as_sentence_model: bool) -> TextSettings:
    from transformers import AutoTokenizer

    tokenizer, config = AutoTokenizer.from_pretrained(folder), read_settings_file(folder / "config.json")
    bert_config, sentence_config = (
        read_settings_file(folder / name) if as_sentence_model else {} for name in SENTENCE_SETTINGS
    )
    prompt = (sentence_config.get("prompts") or {}).get(sentence_config.get("default_prompt_name")) or ""
    lowercase = bool(bert_config.get("do_lower_case"))
    prompt_ids = tokenizer(prompt.lower() if lowercase else prompt)["input_ids"] if prompt else []
    return {
        "most_tokens": bert_config.get("max_seq_length") or _max_tokens(tokenizer, config),
        "pad_token_id": _pad_token_id(tokenizer, config),
        # Padding on the left shifts the positions of the real tokens. XLNet has none, and reads the last place.
        "padding_side": "left" if config.get("model_type") == "xlnet" else "right",
        "has_token_types": _has_token_types(tokenizer, config),
        "prompt": prompt,
        "prompt_tokens": len(prompt_ids) - sum(token in tokenizer.all_special_ids for token in prompt_ids[-1:]),
        "lowercase": lowercase,
        "cross_encoder_activation": _cross_encoder_activation(config, sentence_config) if as_sentence_model else None,
    }


def _max_tokens(tokenizer: Any, config: dict[str, Any]) -> int | None:
    """Return the smaller of the tokenizer's limit and the model's usable positions, or None if neither is known."""
    positions = config.get("max_position_embeddings") or config.get("n_positions") or 0
    if any(family in config.get("model_type", "") for family in OFFSET_POSITIONS):
        positions -= (config.get("pad_token_id") or 0) + 1
    return min((int(limit) for limit in (tokenizer.model_max_length, positions) if 0 < limit < NO_LIMIT), default=None)


def _pad_token_id(tokenizer: Any, config: dict[str, Any]) -> int:
    """Return the id of the token to pad with.

    A decoder's classifier reads the last token that is not padding, so padding must not look like the end of a text.
    """
    configured = config.get("pad_token_id")
    if isinstance(configured, int) and 0 <= configured < len(tokenizer):
        return configured
    ends_every_text = tokenizer("a")["input_ids"][-1:]
    choices = (tokenizer.pad_token_id, tokenizer.eos_token_id, tokenizer.unk_token_id, tokenizer.bos_token_id)
    return next((int(token) for token in choices if token is not None and token not in ends_every_text), 0)


def _has_token_types(tokenizer: Any, config: dict[str, Any]) -> bool:
    """Return whether the tokenizer marks the second text of a pair, and the model reads that mark."""
    import transformers

    cls = getattr(transformers, (config.get("architectures") or [""])[0], None)
    reads_them = cls and TOKENS[2] in inspect.signature(cls.forward).parameters and config.get("type_vocab_size") != 0
    return bool(reads_them and TOKENS[2] in tokenizer("a"))


def _cross_encoder_activation(config: dict[str, Any], sentence_config: dict[str, Any]) -> str | None:
    """Return the name in torch.nn of what `CrossEncoder.predict` applies to the logits. Other models have None."""
    candidates = (
        sentence_config.get("activation_fn"),
        (config.get("sentence_transformers") or {}).get("activation_fn"),
        config.get("sbert_ce_default_activation_function"),
    )
    if activation := next((name for name in candidates if name and name.startswith("torch.")), None):
        return str(activation.rpartition(".")[2])
    if sentence_config.get("model_type") != "CrossEncoder" and not any(candidates):
        return None
    return "Sigmoid" if len(config.get("id2label", ())) == 1 else "Identity"


def load_tokenizer(folder: Path | str, settings: TextSettings) -> Any:
    """Return the model's tokenizer, set up to pad a batch without changing any text's answer."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side=settings["padding_side"])
    if tokenizer.pad_token_id != settings["pad_token_id"]:
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(settings["pad_token_id"])
    tokenizer.model_max_length = settings["most_tokens"] or tokenizer.model_max_length
    return tokenizer


def tokenize_to_length(
    folder: str, settings: TextSettings, texts: Sequence[str | tuple[str, str]], length: int, names: list[str]
) -> Arrays:
    """Tokenize texts or pairs to exactly `length` tokens, and return the inputs in `names`. They must be that long.

    Every position holds a real token, because some runtimes skip padding and would do less work.
    """
    limit = settings["most_tokens"]
    if limit and length > limit:
        raise Skip(f"the model takes at most {limit} tokens; give --seq_len {limit} or less")
    options = {"return_attention_mask": True, "return_token_type_ids": True, "return_tensors": "np"}
    tokens = load_tokenizer(folder, settings)(texts, truncation=True, max_length=length, **options)
    return {name: tokens[name].astype(np.int64) for name in names}
