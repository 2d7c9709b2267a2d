"""Compares transcripts and class names, ignoring case and punctuation."""

import re
import unicodedata

# The start of a letter's Unicode name, in the scripts that put no space between words.
UNSPACED_SCRIPTS = ("CJK ", "HIRAGANA ", "KATAKANA", "THAI ", "LAO ", "KHMER ", "MYANMAR ")


def word_errors(transcript: str, truth: str) -> int:
    """Return the edit distance between two texts in words: the fewest to replace, insert or delete."""
    true_words = normalized_words(truth)
    costs = list(range(len(true_words) + 1))
    for count, word in enumerate(normalized_words(transcript), 1):
        above, costs = costs, [count]
        for position, true_word in enumerate(true_words):
            costs.append(min(above[position] + (word != true_word), above[position + 1] + 1, costs[-1] + 1))
    return costs[-1]


def normalized_words(text: str) -> list[str]:
    """Return the words of a text, case-folded.

    A hyphen separates words; in a script without spaces, each character is one.
    """
    spaced = "".join(map(_spaced, _fold_case(text).replace("\u2019", "'")))
    return re.findall(r"[^ ']+(?:'[^ ']+)*", spaced)


def normalize_class_name(name: str) -> str:
    """Return a class name without case or punctuation, since a folder cannot be named `T-shirt/top`.

    A leading minus sign, and a final `+`, `#` or `-`, are part of the name.
    """
    name = _fold_case(name).strip()
    if (number := parse_whole_number(name)) is not None:
        return str(number)
    sign, ending = ("".join(re.findall(pattern, name)) for pattern in (r"^-(?=\d)", r"[+#-]+$"))
    return sign + "".join(filter(_is_word_character, name)) + ending or name


def parse_whole_number(text: str) -> int | None:
    """Return the non-negative integer that the text spells, or None. A spreadsheet's `1.0` counts as 1."""
    match = re.fullmatch(r"(\d{1,9})([.,]0+)?", text, re.ASCII)
    return int(match[1]) if match else None


def _fold_case(text: str) -> str:
    return unicodedata.normalize("NFKC", text).replace("\u0130", "i").casefold()  # Turkish İ would keep its dot apart


def _is_word_character(character: str) -> bool:
    """Return whether it is a letter, a digit or a mark. `re` omits marks, which are the vowels of Hindi and others."""
    return unicodedata.category(character)[0] in "LMN"


def _spaced(character: str) -> str:
    """Return a space for punctuation, and a character of an unspaced script with a space on each side."""
    if not _is_word_character(character):
        return character if character == "'" else " "
    return f" {character} " if unicodedata.name(character, "").startswith(UNSPACED_SCRIPTS) else character
