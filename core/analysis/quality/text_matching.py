"""Words and names, without what people spell differently: case and punctuation."""

import re
import unicodedata

# MERGED: How far a transcript is from what was said.


def word_errors(heard: str, said: str) -> int:
    """The fewest words to replace, add or drop."""
    wanted = words(said)
    costs = list(range(len(wanted) + 1))
    for count, word in enumerate(words(heard), 1):
        above, costs = costs, [count]
        for position, right in enumerate(wanted):
            costs.append(min(above[position] + (word != right), above[position + 1] + 1, costs[-1] + 1))
    return costs[-1]


# The start of a letter's Unicode name, in the scripts that put no space between words.
UNSPACED = ("CJK ", "HIRAGANA ", "KATAKANA", "THAI ", "LAO ", "KHMER ", "MYANMAR ")


def words(text: str) -> list[str]:
    """A hyphen parts two words. In a script without spaces, each character is one."""
    spaced = "".join(map(_spaced, _without_case(text).replace("\u2019", "'")))
    return re.findall(r"[^ ']+(?:'[^ ']+)*", spaced)


def plain_name(name: str) -> str:
    """A folder cannot be named T-shirt/top. A minus sign and a final plus are part of a name."""
    name = _without_case(name).strip()
    if (number := whole_number(name)) is not None:
        return str(number)
    sign, ending = ("".join(re.findall(pattern, name)) for pattern in (r"^-(?=\d)", r"[+#-]+$"))
    return sign + "".join(filter(_is_of_a_word, name)) + ending or name


def whole_number(text: str) -> int | None:
    """A spreadsheet may have made 1 into 1.0."""
    found = re.fullmatch(r"(\d{1,9})([.,]0+)?", text, re.ASCII)
    return int(found[1]) if found else None


def _without_case(text: str) -> str:
    return unicodedata.normalize("NFKC", text).replace("\u0130", "i").casefold()  # Turkish İ would keep its dot apart


def _is_of_a_word(character: str) -> bool:
    """`re` does not count marks, which in Hindi and many other scripts are the vowels."""
    return unicodedata.category(character)[0] in "LMN"


def _spaced(character: str) -> str:
    if not _is_of_a_word(character):
        return character if character == "'" else " "
    return f" {character} " if unicodedata.name(character, "").startswith(UNSPACED) else character
