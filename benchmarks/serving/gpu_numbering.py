"""A server numbers the cards by its own environment, which need not be ours."""

import os

from veribench.core.common.errors import Skip

CUDA, HIP = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"


def visible(variable: str) -> list[str] | None:
    """The driver's numbers or ids of the cards that we call 0, 1 and so on. None if all are visible."""
    return (
        [each.strip() for each in os.environ[variable].split(",") if each.strip()] if variable in os.environ else None
    )


def only_the_card(index: int) -> dict[str, str]:
    """Variables that leave a child just the card that we call `cuda:index`."""
    narrowed = {CUDA: str(index)}
    for variable in (CUDA, HIP):
        if (cards := visible(variable)) is not None:
            if index >= len(cards):
                raise Skip(f"{variable}={os.environ[variable]} leaves no cuda:{index}")
            narrowed[variable] = cards[index]
    return narrowed


def our_name_for(card: str) -> str:
    """Of the card that the driver calls so. Just `gpu` for one that is hidden from us."""
    cards = visible(HIP) or visible(CUDA)
    if cards is None:
        return f"cuda:{card}" if card.isdecimal() else "gpu"
    return f"cuda:{cards.index(card)}" if card in cards else "gpu"
