"""Builds prompts of a known length that share no prefix, so that a server's cache cannot speed them up."""

import itertools
import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from veribench.core.common.errors import Failure, Skip
from veribench.core.common.notices import Fault
from veribench.utils.config import texts

OPENING_WORDS = 5  # These are drawn again for every request.
SHORT_PROBE_WORDS, LONG_PROBE_WORDS = 8, 40  # The words in the two probe prompts that measure the tokens per word.
SLACK_TOKENS = 4
MIN_TOKEN_SHARE = 0.9  # A prompt with a smaller share of its expected tokens was truncated.


@cache
def _vocabulary() -> tuple[str, ...]:
    return tuple(texts()["serving"]["words"].split())


def random_words(count: int, seed: int | None = None) -> str:
    """Return `count` random words.

    The generator is made here, since a shared one would repeat in every forked worker.
    """
    return " ".join(random.Random(seed).choices(_vocabulary(), k=count))


def _shared_prefix(count: int) -> str:
    """Return a prefix of `count` words that is the same in every round and run."""
    return f"{random_words(count, seed=0)} " if count else ""


def story_prompt(count: int, shared: str = "") -> str:
    """Return random words and a request for a long story, since not every server can be told to ignore end-of-text."""
    return f"{shared}{random_words(count)}{texts()['serving']['invitation']}"


def with_new_opening(prompt: str) -> str:
    """Return the prompt with other first words, so that none of it is in the server's cache."""
    return f"{random_words(OPENING_WORDS)} {prompt.split(maxsplit=OPENING_WORDS)[-1]}"


def filler(count: int) -> str:
    """Return about `count` words to put before a question.

    They end in an ordinary sentence, which helps small models.
    """
    sentence = texts()["language"]["passage"].partition(".")[0]
    return f"{random_words(max(0, count - len(sentence.split())))}\n\n{sentence}.\n\n"


def question(text: str, shared: str = "", filler: str = "") -> str:
    """Return the prompt for a question. A random number keeps all that follows it out of the server's cache."""
    return f"{shared}{random.Random().randrange(10**9, 10**10)}\n\n{filler}{text}"


@dataclass(frozen=True)
class Prompt:
    """The text of one request."""

    text: str
    min_tokens: float = 0  # A server that counts fewer has truncated the prompt.


@dataclass(frozen=True)
class TokenEstimate:
    """How many tokens the server counts for a prompt of a given number of words."""

    overhead: float  # The tokens of the server's template and of the request for a story.
    per_word: float

    @classmethod
    def from_counts(cls, short_tokens: int, long_tokens: int) -> "TokenEstimate":
        """Return the estimate that fits the server's counts for the short and the long probe prompt."""
        if long_tokens <= short_tokens:
            detail = f"the server counts {long_tokens} tokens in a long prompt, and {short_tokens} in a short one"
            raise Failure(Fault.REQUESTS_FAILED.message(f"cut prompt: {detail}"))
        per_word = (long_tokens - short_tokens) / (LONG_PROBE_WORDS - SHORT_PROBE_WORDS)
        return cls(short_tokens - SHORT_PROBE_WORDS * per_word, per_word)


class SyntheticPrompts:
    """An endless supply of random prompts of about `tokens` tokens, of which the first `shared_tokens` never change."""

    def __init__(self, estimate: TokenEstimate, tokens: int, shared_tokens: int) -> None:
        shared_words = round(shared_tokens / estimate.per_word)
        self.shared = _shared_prefix(shared_words)
        self.random_word_count = round((tokens - estimate.overhead) / estimate.per_word) - shared_words
        self._min_tokens = MIN_TOKEN_SHARE * tokens - SLACK_TOKENS
        if self.random_word_count < OPENING_WORDS:
            needed = round(estimate.overhead + (OPENING_WORDS + shared_words) * estimate.per_word)
            raise Skip(f"with the server's template, a prompt needs {needed} tokens. Raise --prompt_tokens")

    def __next__(self) -> Prompt:
        return Prompt(story_prompt(self.random_word_count, self.shared), self._min_tokens)


class UserPrompts:
    """An endless supply of the user's prompts, in turn, each after a few random words that defeat caching."""

    def __init__(self, rows: Sequence[str], estimate: TokenEstimate, shared_tokens: int, first: int) -> None:
        self.shared = _shared_prefix(round(shared_tokens / estimate.per_word))
        self._rows = itertools.islice(itertools.cycle(rows), first % len(rows), None)
        self.longest = max(rows, key=len)

    def prompt_for(self, row: str) -> Prompt:
        """Return the prompt for one row of the user's data."""
        text = f"{self.shared}{random_words(OPENING_WORDS)}\n\n{row}"
        return Prompt(text, MIN_TOKEN_SHARE * len(text.split()) - SLACK_TOKENS)

    def __next__(self) -> Prompt:
        return self.prompt_for(next(self._rows))
