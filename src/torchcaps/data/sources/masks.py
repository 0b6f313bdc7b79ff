"""Which files are the masks of others. A name alone is no proof: a class may be `with_mask`."""

import re
from collections.abc import Sequence

from torchcaps.data.listing import CONTAINER_WORDS, words

Route = tuple[str, ...]  # the steps of a file's path

_MASK_WORD = re.compile(
    r"\b(masks?|segs?|segm|segmentations?|labels?|labelmaps?|gt|ground ?truths?|annotations?)\b"
)
_HINT = re.compile("mask|seg|label|gt|truth|annot", re.IGNORECASE)  # spares most files the rest


def masks_among(routes: Sequence[Route], dims: int) -> set[Route]:
    """The routes, each from its class's folder on, that lead to masks of the other files."""
    marked = {route for route in routes if _HINT.search("/".join(route)) and _is_marked(route)}
    plain = [route for route in routes if route not in marked] if marked else []
    folders = {route[:depth] for route in plain for depth in range(1, len(route))}
    twins = set(map(_without_roles, plain))

    def is_mask(route: Route) -> bool:
        if _without_roles(route) in twins:  # 1_mask.png beside 1.png, masks/1.png and images/1.png
            return True
        for depth in range(1, len(route) - 1):
            if _MASK_WORD.fullmatch(_spaced(route[depth])) and route[:depth] in folders:
                return True
        # In a patient's folder, as with MRI sequences, the mask has no twin.
        is_photograph = route[-1].lower().endswith((".jpg", ".jpeg"))  # JPEG would blur a mask
        is_of_a_case = (dims == 3 or len(route) > 2) and route[:-1] in folders and not is_photograph
        return is_of_a_case and _MASK_WORD.search(_stem(route)) is not None

    return set(filter(is_mask, marked))


def _spaced(name: str) -> str:
    """A name's words and numbers; without the `Tr` of the Decathlon's `labelsTr`."""
    return " ".join(words(re.sub(r"([0-9]+)", r" \1 ", name.removesuffix("Tr"))))


def _stem(route: Route) -> str:
    return _spaced(route[-1].removesuffix(".gz").rpartition(".")[0] or route[-1])


def _is_marked(route: Route) -> bool:
    top = _spaced(route[0])
    if _MASK_WORD.search(top):  # `masks` and `cat_masks` may be masks; `face_mask` is a class
        return _MASK_WORD.fullmatch(top) is not None or top.endswith("s")
    return any(map(_MASK_WORD.search, [*map(_spaced, route[1:-1]), _stem(route)]))


def _without_roles(route: Route) -> str:
    """What a picture and its mask have in common. The last number of `1_mask_2` counts masks."""
    stem = re.sub(rf"(?<=[0-9] ){_MASK_WORD.pattern} [0-9]+$", "", _stem(route))
    text = _MASK_WORD.sub("", " ".join([*map(_spaced, route[:-1]), stem]))
    return " ".join(word for word in text.split() if word not in CONTAINER_WORDS)
