"""Prompts of a known length that share no prefix, in any round or run."""

import itertools
import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from veribench.core.common.errors import Failure, Skip
from veribench.core.common.notices import Fault
from veribench.utils.config import texts

OPENING_WORDS = 5  # drawn afresh for every request
SHORT, LONG = 8, 40  # words, in the two trials that find the tokenizer's rate
SLACK_TOKENS = 4
LEAST_SHARE = 0.9  # of the expected tokens, below which a prompt was cut


@cache
def _vocabulary() -> tuple[str, ...]:
    return tuple(texts()["serving"]["words"].split())


def words(count: int, seed: int | None = None) -> str:
    """A generator that outlived the call would start alike in every forked worker."""
    return " ".join(random.Random(seed).choices(_vocabulary(), k=count))


def _shared_prefix(count: int) -> str:
    """The same in every round and run."""
    return f"{words(count, seed=0)} " if count else ""


def story(count: int, shared: str = "") -> str:
    """It invites a long reply, since not every server can be told to ignore the end of one."""
    return f"{shared}{words(count)}{texts()['serving']['invitation']}"


def reopened(prompt: str) -> str:
    """Return the prompt with other first words, so that none of it is in the server's cache."""
    return f"{words(OPENING_WORDS)} {prompt.split(maxsplit=OPENING_WORDS)[-1]}"


def filler(count: int) -> str:
    """Return about that many words to stand before a question. An ordinary sentence ends them, for small models."""
    sentence = texts()["language"]["passage"].partition(".")[0]
    return f"{words(max(0, count - len(sentence.split())))}\n\n{sentence}.\n\n"


def question(text: str, shared: str = "", filler: str = "") -> str:
    """A fresh number keeps all that follows it out of the server's cache."""
    return f"{shared}{random.Random().randrange(10**9, 10**10)}\n\n{filler}{text}"


@dataclass(frozen=True)
class Prompt:
    text: str
    fewest_tokens: float = 0  # that the server must count


@dataclass(frozen=True)
class TokenRate:
    overhead: float  # the server's template, and the invitation
    per_word: float

    @classmethod
    def between(cls, short_tokens: int, long_tokens: int) -> "TokenRate":
        if long_tokens <= short_tokens:
            detail = f"the server counts {long_tokens} tokens in a long prompt, and {short_tokens} in a short one"
            raise Failure(Fault.REQUESTS_FAILED.saying(f"cut prompt: {detail}"))
        per_word = (long_tokens - short_tokens) / (LONG - SHORT)
        return cls(short_tokens - SHORT * per_word, per_word)


class MadeUpPrompts:
    def __init__(self, rate: TokenRate, tokens: int, shared_tokens: int) -> None:
        shared_words = round(shared_tokens / rate.per_word)
        self.shared = _shared_prefix(shared_words)
        self.own_words = round((tokens - rate.overhead) / rate.per_word) - shared_words
        self._fewest = LEAST_SHARE * tokens - SLACK_TOKENS
        if self.own_words < OPENING_WORDS:
            needed = round(rate.overhead + (OPENING_WORDS + shared_words) * rate.per_word)
            raise Skip(f"with the server's template, a prompt needs {needed} tokens. Raise --prompt_tokens")

    def __next__(self) -> Prompt:
        return Prompt(story(self.own_words, self.shared), self._fewest)


class OwnPrompts:
    """The user's, in turn, each after a few fresh words."""

    def __init__(self, rows: Sequence[str], rate: TokenRate, shared_tokens: int, first: int) -> None:
        self.shared = _shared_prefix(round(shared_tokens / rate.per_word))
        self._rows = itertools.islice(itertools.cycle(rows), first % len(rows), None)
        self.longest = max(rows, key=len)

    def of(self, row: str) -> Prompt:
        text = f"{self.shared}{words(OPENING_WORDS)}\n\n{row}"
        return Prompt(text, LEAST_SHARE * len(text.split()) - SLACK_TOKENS)

    def __next__(self) -> Prompt:
        return self.of(next(self._rows))
