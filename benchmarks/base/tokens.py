"""How a model's texts become tokens: the settings in its folder, and rows of an exact length for timing."""

import inspect
import json
from pathlib import Path
from typing import Any

from veribench.benchmarks.base.model_sources import settings_digest
from veribench.benchmarks.base.state import Arrays, TextSettings
from veribench.core.common.cache import cached_folder, versions
from veribench.core.common.errors import Skip
from veribench.utils.inputs.data_inputs import TOKENS

import numpy as np

# sentence-transformers keeps the length and the case in the first, and the prompt and the activation in the second.
SENTENCE_SETTINGS = ("sentence_bert_config.json", "config_sentence_transformers.json")
NO_LIMIT = 10**9  # transformers writes 1e30 for a tokenizer that has none
# These number their positions from just past the padding token's id, so their first positions are never used.
OFFSET_POSITIONS = ("roberta", "camembert", "mpnet", "longformer")


def settings_in(file: Path) -> dict[str, Any]:
    """Return a JSON file's settings, or none if the model has no such file."""
    return dict(json.loads(file.read_bytes())) if file.is_file() else {}


def text_settings(folder: Path, as_sentence_model: bool = True) -> TextSettings:
    """Return all that decides the model's tokens. With `as_sentence_model`, sentence-transformers' files count too."""

    def save(target: Path) -> None:
        (target / "text.json").write_text(json.dumps(_read_settings(folder, as_sentence_model)), "utf-8")

    key = [
        settings_digest(folder),
        as_sentence_model,
        versions("transformers"),
    ]  # cached, as transformers is slow to import
    found: TextSettings = json.loads((cached_folder("text", key, save) / "text.json").read_bytes())
    return found


def _read_settings(folder: Path, as_sentence_model: bool) -> TextSettings:
    from transformers import AutoTokenizer

    tokenizer, config = AutoTokenizer.from_pretrained(folder), settings_in(folder / "config.json")
    of_the_text, of_the_model = (settings_in(folder / name) if as_sentence_model else {} for name in SENTENCE_SETTINGS)
    prompt = (of_the_model.get("prompts") or {}).get(of_the_model.get("default_prompt_name")) or ""
    lowercase = bool(of_the_text.get("do_lower_case"))
    prompt_ids = tokenizer(prompt.lower() if lowercase else prompt)["input_ids"] if prompt else []
    return {
        "most_tokens": of_the_text.get("max_seq_length") or _most_tokens(tokenizer, config),
        "pad_token_id": _pad_token_id(tokenizer, config),
        # Padding on the left shifts the positions of the real tokens. XLNet has none, and reads the last place.
        "padding_side": "left" if config.get("model_type") == "xlnet" else "right",
        "has_token_types": _has_token_types(tokenizer, config),
        "prompt": prompt,
        "prompt_tokens": len(prompt_ids) - sum(each in tokenizer.all_special_ids for each in prompt_ids[-1:]),
        "lowercase": lowercase,
        "cross_encoder_activation": _cross_encoder_activation(config, of_the_model) if as_sentence_model else None,
    }


def _most_tokens(tokenizer: Any, config: dict[str, Any]) -> int | None:
    positions = config.get("max_position_embeddings") or config.get("n_positions") or 0
    if any(family in config.get("model_type", "") for family in OFFSET_POSITIONS):
        positions -= (config.get("pad_token_id") or 0) + 1
    return min((int(each) for each in (tokenizer.model_max_length, positions) if 0 < each < NO_LIMIT), default=None)


def _pad_token_id(tokenizer: Any, config: dict[str, Any]) -> int:
    """A decoder's classifier reads the last token that is not padding, so padding must not look like a text's end."""
    if isinstance(own := config.get("pad_token_id"), int) and 0 <= own < len(tokenizer):
        return own
    ends_every_text = tokenizer("a")["input_ids"][-1:]
    choices = (tokenizer.pad_token_id, tokenizer.eos_token_id, tokenizer.unk_token_id, tokenizer.bos_token_id)
    return next((int(each) for each in choices if each is not None and each not in ends_every_text), 0)


def _has_token_types(tokenizer: Any, config: dict[str, Any]) -> bool:
    """Return whether the tokenizer marks the second text of a pair, and the model reads that mark."""
    import transformers

    kind = getattr(transformers, (config.get("architectures") or [""])[0], None)
    reads_them = kind and TOKENS[2] in inspect.signature(kind.forward).parameters and config.get("type_vocab_size") != 0
    return bool(reads_them and TOKENS[2] in tokenizer("a"))


def _cross_encoder_activation(config: dict[str, Any], of_the_model: dict[str, Any]) -> str | None:
    """Return the name in torch.nn of what `CrossEncoder.predict` applies to the logits. Other models have None."""
    places = (
        of_the_model.get("activation_fn"),
        (config.get("sentence_transformers") or {}).get("activation_fn"),
        config.get("sbert_ce_default_activation_function"),
    )
    if named := next((name for name in places if name and name.startswith("torch.")), None):
        return str(named.rpartition(".")[2])
    if of_the_model.get("model_type") != "CrossEncoder" and not any(places):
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


def full_rows(folder: str, settings: TextSettings, texts: list[str], length: int, names: list[str]) -> Arrays:
    """The texts must be long enough. Real tokens all the way, because some runtimes skip padding and do less work."""
    if length > (most := settings["most_tokens"] or length):
        raise Skip(f"the model takes at most {most} tokens; give --seq_len {most} or less")
    asked = {"return_attention_mask": True, "return_token_type_ids": True, "return_tensors": "np"}
    tokens = load_tokenizer(folder, settings)(texts, truncation=True, max_length=length, **asked)
    return {name: tokens[name].astype(np.int64) for name in names}
