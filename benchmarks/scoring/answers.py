"""The class that each label means, once the model has shown how many it has."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path

from veribench.benchmarks.scoring.samples import Samples
from veribench.core.errors import Unavailable, Unplannable
from veribench.core.notices import Caution, Notice
from veribench.utils.datasets.labels import SYNSET, Match, in_sorted_order, match_labels
from veribench.utils.datasets.told import some_of

IMAGENET_CLASSES = 1000
NAMING = "list its classes in order in a labels.txt beside it"


def matched(samples: Samples, classes: Sequence[str], count: int) -> tuple[Match, list[Notice]]:
    labels = samples.labels
    if count == IMAGENET_CLASSES and all(map(SYNSET.fullmatch, labels)) and not set(labels) <= set(classes):
        classes = _synsets(labels)
    # Training on subfolders numbers them in sorted order.
    by_order = in_sorted_order(labels, count) if not classes and Path(samples.data.path).is_dir() else None
    try:
        match = match_labels(labels, classes or [f"LABEL_{index}" for index in range(count)])
    except Unplannable as error:
        if not by_order:
            raise Unavailable(str(error).removesuffix(".") + ("" if classes else f", or {NAMING}")) from error
        detail = f"the model does not name its classes, so they are taken to be {some_of(labels)}; if not, {NAMING}"
        return by_order, [Caution.GUESSED_CLASSES.saying(detail)]
    if by_order and (label := next((each for each in labels if by_order[each] != match[each]), None)):
        raise Unavailable(
            f"the label {label} is ambiguous: it may mean class {match[label]}, or class {by_order[label]} as the "
            f"folders sort ({some_of(labels)}). The model's classes have no names: {NAMING}"
        )
    return match, []


def _synsets(labels: Sequence[str]) -> Sequence[str]:
    if len(labels) == IMAGENET_CLASSES:
        return labels
    if not importlib.util.find_spec("timm"):
        raise Unavailable("matching some of ImageNet's synsets to classes needs timm's list. Run `pip install timm`")
    from timm.data import ImageNetInfo

    return list(ImageNetInfo().label_names())
