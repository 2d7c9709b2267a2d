"""How far a transcript is from what was said."""

from veribench.core.spelling import words


def word_errors(heard: str, said: str) -> int:
    """The fewest words to replace, add or drop."""
    wanted = words(said)
    costs = list(range(len(wanted) + 1))
    for count, word in enumerate(words(heard), 1):
        above, costs = costs, [count]
        for position, right in enumerate(wanted):
            costs.append(min(above[position] + (word != right), above[position + 1] + 1, costs[-1] + 1))
    return costs[-1]
