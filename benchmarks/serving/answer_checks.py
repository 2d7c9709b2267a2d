"""Checks that a server still answers correctly under load, by comparison with what it writes when idle."""

import itertools
import re
from dataclasses import dataclass

from veribench.benchmarks.serving import prompts
from veribench.benchmarks.serving.requester import Requester
from veribench.benchmarks.serving.stream import Reply
from veribench.core.schema import Check
from veribench.utils.config import texts

ANSWER_TOKENS = 24
ANSWER_TOKENS_AFTER_REASONING = 512
QUESTION_TOKENS = 24  # The most that a question takes, with the random number before it.
HOW_TO_SKIP_QUESTIONS = "give --no-known-answers"
REPEATED_UNIT = re.compile(r"(.{1,12}?)\1{3,}")
MIN_JUDGED_CHARACTERS, MAX_JUDGED_CHARACTERS = 4, 1000
ALLOWED_GARBAGE_SHARE = 0.02  # One garbage reply is always allowed, whatever its share of the load.
MAX_REPLAYS = 3


@dataclass(frozen=True)
class Question:
    """A question whose right answer is known."""

    text: str
    answer: str
    is_long: bool  # Filler text before the question makes it as long as the load's prompts.

    def __str__(self) -> str:
        return f"{self.text!r} after a long prompt" if self.is_long else repr(self.text)


class KnownAnswers:
    """Asks the idle server some questions, and repeats under load those that it answered correctly."""

    def __init__(self, requester: Requester, shared_prefix: str, filler_words: int, max_tokens: int) -> None:
        """`filler_words` and `max_tokens` are the sizes of the load's requests, which the server is known to accept."""
        self._requester = requester
        self._shared_prefix = shared_prefix
        self._filler_words, self._max_tokens = filler_words, max_tokens
        self._tokens_to_reason = ANSWER_TOKENS_AFTER_REASONING
        self._filler = prompts.filler(filler_words)  # It is reused under load, so that only the load differs.
        self.correct_when_idle: list[Question] = []

    async def check_when_idle(self) -> list[Check]:
        """Ask the idle server every question, and return a check for the short ones and one for the long ones.

        Two thirds of the short questions must be right. A long prompt may distract a model, so a third of those is
        enough.
        """
        short = await self._ask_all(is_long=False)
        if await self._was_still_reasoning(short):
            short = await self._ask_all(is_long=False)
        if self._requester.uses_reasoning and _is_any_too_long(short):  # The context has no room for long reasoning.
            self._tokens_to_reason = max(ANSWER_TOKENS, self._max_tokens)
            short = await self._ask_all(is_long=False)
        checks, long = [self._judge("known_answer", short, share=2 / 3)], {}
        if checks[0].passed:
            if _is_any_too_long(long := await self._ask_all(is_long=True)):  # The answer did not fit the context.
                excess = max(0, self._answer_tokens - self._max_tokens) + QUESTION_TOKENS
                self._filler = prompts.filler(self._filler_words - excess)
                long = await self._ask_all(is_long=True)
            checks.append(self._judge("known_answer_in_long_prompts", long, share=1 / 3))
        # Long and short questions alternate, so that even a brief load asks both kinds.
        right = ([asked for asked, reply in replies.items() if _is_right(reply)] for replies in (long, short))
        self.correct_when_idle = list(filter(None, itertools.chain(*itertools.zip_longest(*right))))
        return checks

    @property
    def _answer_tokens(self) -> int:
        return self._tokens_to_reason if self._requester.uses_reasoning else ANSWER_TOKENS

    async def ask(self, question: Question, due: float | None = None, tokens: int | None = None) -> Reply:
        """Ask one question, and return the reply with its record marked right or wrong.

        `due` is when a request of the load should start. Without it, the server is taken to be idle.
        """
        requester = self._requester
        tokens = tokens or self._answer_tokens
        context = (self._shared_prefix, self._filler) if question.is_long else ()
        text = prompts.question(question.text, *context)
        if due is None:
            reply = await requester.send_when_idle(text, tokens, force_length=False)
        else:
            reply = await requester.send(text, tokens, False, due)
        reply.record.is_right = question.answer.lower() in reply.answer.lower()
        if not reply.record.is_right and not reply.record.error:
            reply.record.detail = str(question)
        if due is not None and not _is_right(reply):
            requester.log_server_message(reply.error_message or reply.answer)
        return reply

    async def _ask_all(self, is_long: bool) -> dict[Question, Reply]:
        known = texts()["serving"][self._requester.request_format.route]
        return {
            question: await self.ask(question) for question in (Question(text, known[text], is_long) for text in known)
        }

    async def _was_still_reasoning(self, replies: dict[Question, Reply]) -> bool:
        """Return whether the replies were truncated in mid-reasoning, and remember that in the requester.

        Where a chat template opens the reasoning, only a reply that is long enough to close it shows that the model
        reasons.
        """
        requester = self._requester
        are_truncated = all(
            (reply.record.output_tokens or 0) >= ANSWER_TOKENS or reply.is_only_hidden_reasoning
            for reply in replies.values()
        )
        if requester.uses_reasoning or requester.request_format.route != "chat" or not are_truncated:
            return False
        question, truncated = next(iter(replies.items()))
        complete = await self.ask(question, tokens=ANSWER_TOKENS_AFTER_REASONING)
        requester.uses_reasoning = complete.has_reasoning or (_is_right(complete) and not _is_right(truncated))
        return requester.uses_reasoning

    def _judge(self, name: str, replies: dict[Question, Reply], share: float) -> Check:
        """Return a check that passes if at least `share` of the answered questions are right."""
        answered = [reply for reply in replies.values() if not reply.record.error]
        wrong = [reply for reply in answered if not reply.record.is_right]
        if not answered:
            first = next(iter(replies.values()))
            self._requester.log_server_message(first.error_message)
            cause = f"{first.record.error}, {first.record.detail}"
            detail = f"none of {len(replies)} questions was answered with no load: {cause}"
            return Check(name=name, passed=False, detail=f"{detail}. To do without them, {HOW_TO_SKIP_QUESTIONS}")
        right = len(answered) - len(wrong)
        check = Check(
            name=name, passed=right >= share * len(answered), detail=f"{right} of {len(answered)} right with no load"
        )
        if not check.passed:
            self._requester.log_server_message(wrong[0].answer)
            check.detail += f". It missed {wrong[0].record.detail}"
            check.detail += f". If the model cannot be expected to know, {HOW_TO_SKIP_QUESTIONS}"
        return check


def _is_any_too_long(replies: dict[Question, Reply]) -> bool:
    return any(reply.refusal == "body" for reply in replies.values())


def _is_right(reply: Reply) -> bool:
    return bool(reply.record.is_right) and not reply.record.error


def looks_like_garbage(text: str, prompt: str) -> bool:
    """Return whether most of a reply repeats a few characters, cannot be printed, or is in another script."""
    letters = "".join(text.split())[:MAX_JUDGED_CHARACTERS]
    if len(letters) < MIN_JUDGED_CHARACTERS:
        return False
    repeated = sum(len(match[0]) for match in REPEATED_UNIT.finditer(letters))
    expects_ascii = prompt.isascii()
    strange = sum(
        not char.isprintable() or char == "\ufffd" or (expects_ascii and not char.isascii()) for char in letters
    )
    return 2 * max(repeated, strange) > len(letters)


class GarbageCheck:
    """Checks that the replies under load are ordinary text.

    A small model writes garbage by itself now and then, so garbage is a fault only if the idle server writes none.
    """

    def __init__(self, requester: Requester, max_tokens: int, idle_prompt: str, idle_reply: Reply) -> None:
        self._requester = requester
        self._max_tokens = max_tokens
        self._idle_prompt = idle_prompt
        self._is_garbage_when_idle = looks_like_garbage(idle_reply.text, idle_prompt)
        self._replies = self._garbled = 0
        self._examples: dict[str, str] = {}  # A few prompts, each with the garbage that it got.

    def add(self, prompt: str, reply: Reply) -> None:
        """Count one reply of the load."""
        self._replies += 1
        if not self._is_garbage_when_idle and looks_like_garbage(reply.text, prompt):
            self._garbled += 1
            if len(self._examples) < MAX_REPLAYS:
                self._examples[prompt] = reply.text

    async def check_after_load(self) -> list[Check]:
        """Return the check, or nothing if the idle server writes garbage too, since the load is then not to blame."""
        if self._is_garbage_when_idle or not self._replies:
            return []
        passed = self._garbled <= max(1, ALLOWED_GARBAGE_SHARE * self._replies)
        detail = f"{self._garbled} of {self._replies} replies under load look like garbage"
        if not passed:
            # The load may have corrupted the cache of those prompts. A model that garbles most also garbles new ones.
            is_common = 2 * self._garbled > self._replies
            replays = [prompts.with_new_opening(prompt) if is_common else prompt for prompt in self._examples]
            # A server that the load has broken for good now also garbles the prompt that it answered before.
            if await self._is_garbled_again(*replays) and not await self._is_garbled_again(self._idle_prompt):
                return []
            self._requester.log_server_message(next(iter(self._examples.values())))
            detail += ", such as one token over and over. With no load the server wrote ordinary text"
        return [Check(name="no_garbage_under_load", passed=passed, detail=detail, level="finite")]

    async def _is_garbled_again(self, *sent: str) -> bool:
        """Return whether the idle server answers any of these prompts with garbage."""
        for prompt in sent:
            reply = await self._requester.send_when_idle(prompt, self._max_tokens, force_length=True)
            if looks_like_garbage(reply.text, prompt):
                return True
        return False
