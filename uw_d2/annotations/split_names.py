"""Recognizing splits in the names of directories, files and keys."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

SPLITS = ("train", "val", "test")
TRAINVAL = "trainval"
"""The union of ``train`` and ``val``, which a more specific name may subdivide."""
_CAMEL_CASE_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z])")
_WORD = re.compile(r"[^\W\d_]+|\d+")
_GENERIC = r"(?:data)?sets?|data|obj|images?|imgs?|labels?|masks?|splits?|lists?|ids|files|names"
_GENERIC_WORD = re.compile(rf"{_GENERIC}|annotations?|(?:19|20)\d\d")
_SPLIT = r"trainval|train(?:ing)?|val(?:id(?:ation|ate|ating)?)?|test(?:ing)?"
_SPLIT_WORD = re.compile(rf"({_SPLIT})({_GENERIC})?")
_SPLIT_SUBSTRING = re.compile(f"({_SPLIT})")
_HELD_OUT_WORD = re.compile(
    r"(?<![a-z])(?:(?P<val>dev|minival)|(?P<test>h[eo]ld[ _-]?out)|eval(?:uation)?)(?![a-z])",
    re.IGNORECASE,
)
_OPPOSITE_OF_VALID = re.compile(r"empty|(in|not[ _-]?)valid|negatives?|rejected", re.IGNORECASE)


@dataclass(frozen=True)
class SplitName:
    """A name's ``split``, if it has one, and its other words, except generic ones like "data"."""

    split: str | None
    qualifiers: tuple[str, ...]

    @property
    def unqualified_split(self) -> str | None:
        """The split of a name like ``val2017`` or ``TrainImages``; ``None`` for ``pool_test``."""
        return None if self.qualifiers else self.split


@cache
def parse_split_name(name: str) -> SplitName:
    """Parse ``name``, which is a directory name, a file's stem, a key or a table cell."""
    splits, qualifiers = [], []
    for word in _WORD.findall(_CAMEL_CASE_BOUNDARY.sub(" ", name).lower()):
        if _SPLIT_WORD.fullmatch(word):
            splits.append(next(split for split in (TRAINVAL, *SPLITS) if word.startswith(split)))
        elif not _GENERIC_WORD.fullmatch(word):
            qualifiers.append(word)
    if splits == ["train", "val"]:
        splits = [TRAINVAL]
    elif splits[:1] == ["train"] and splits[-1] != "train" and len(splits) == len(set(splits)):
        splits = []  # As in `train_test_split`.
    return SplitName(splits[-1] if splits else None, tuple(qualifiers))


def parse_sibling_names(names: Iterable[str]) -> dict[str, SplitName]:
    """Parse ``names`` that are alternatives, such as the subdirectories of one directory.

    Some names are a split only in context: ``fishtest`` next to ``fishtrain``, or ``dev`` and
    ``holdout`` next to ``train``. ``eval`` is the one of ``val`` and ``test`` that is missing.
    """
    parsed_names = {name: parse_split_name(name) for name in names}
    names_by_affixes: dict[tuple[str, str], dict[str, SplitName]] = defaultdict(dict)
    for name, parsed in parsed_names.items():
        parts = _SPLIT_SUBSTRING.split(name.lower())
        if not parsed.split and len(parts) == 3:
            names_by_affixes[parts[0], parts[2]][name] = parse_split_name(" ".join(parts))
    for group in names_by_affixes.values():
        if len({parsed.split for parsed in group.values()}) > 1:
            parsed_names |= group
    splits = {parsed.split for parsed in parsed_names.values()}
    train_qualifiers = {x.qualifiers for x in parsed_names.values() if x.split == "train"}
    for name, parsed in parsed_names.items() if train_qualifiers else ():
        if not parsed.split and (match := _HELD_OUT_WORD.search(name)):
            candidates = ({match.lastgroup} if match.lastgroup else {"val", "test"}) - splits
            qualifiers = parse_split_name(_HELD_OUT_WORD.sub(" ", name)).qualifiers
            if len(candidates) == 1 and qualifiers in train_qualifiers:
                parsed_names[name] = SplitName(candidates.pop(), qualifiers)
    return parsed_names


class SplitDirectories:
    """The splits that directory names under ``root`` declare.

    A name is judged with its siblings: ``fish_test`` is a split next to ``fish_train`` but not
    next to ``dive1``, and DeepFish's ``valid`` next to ``empty`` means "has a fish".

    Args:
        directories: The directories under ``root`` that contain images or labels.
    """

    def __init__(self, root: Path, directories: Iterable[Path]) -> None:
        children: dict[Path, set[str]] = defaultdict(set)
        for directory in directories:
            while directory != root and directory.name not in children[directory.parent]:
                children[directory.parent].add(directory.name)
                directory = directory.parent
        self._is_valid_a_status = any(
            "valid" in map(str.lower, names) and any(map(_OPPOSITE_OF_VALID.fullmatch, names))
            for names in children.values()
        )
        self._splits: dict[Path, str] = {}
        self._confirmed: set[Path] = set()
        self._splits_by_parent: dict[Path, set[str]] = {}
        self.unconfirmed: list[Path] = []
        """The directories that have "test" in their name, but are not read as a split."""
        for parent, names in children.items():
            self._classify_siblings(parent, sorted(names))

    def find_split(self, directory: Path) -> str | None:
        """Return the split of ``directory``, which may be ``TRAINVAL``.

        The outermost split directory decides, preferring one whose sibling is another split.
        A ``train`` directory may contain a split that it has no sibling for.
        """
        matches = [path for path in (directory, *directory.parents)[::-1] if path in self._splits]
        specific = [path for path in matches if self._splits[path] != TRAINVAL]
        confirmed = [path for path in specific if path in self._confirmed]
        if not (outermost := next(iter(confirmed or specific or matches), None)):
            return None
        if self._splits[outermost] == "train":
            inner_splits = (self._splits[path] for path in specific if outermost in path.parents)
            sibling_splits = self._splits_by_parent[outermost.parent]
            return next((split for split in inner_splits if split not in sibling_splits), "train")
        return self._splits[outermost]

    def _classify_siblings(self, parent: Path, names: list[str]) -> None:
        parsed_names = parse_sibling_names(names)
        splits = {parsed.split for parsed in parsed_names.values() if parsed.split}
        self._splits_by_parent[parent] = splits
        other_words = {parsed.qualifiers for parsed in parsed_names.values() if not parsed.split}
        is_confirmed = len(splits) > 1 or (
            "train" in splits and any(_HELD_OUT_WORD.search(" ".join(x)) for x in other_words)
        )
        for name, parsed in parsed_names.items():
            if not parsed.split:
                continue
            is_named_split = not parsed.qualifiers or parsed.qualifiers in other_words
            if re.search("valid(?!at)", name, re.IGNORECASE):
                is_named_split = is_named_split and not self._is_valid_a_status
            elif parsed.split == "val":
                is_named_split = True
            if is_confirmed:
                self._confirmed.add(parent / name)
            if is_confirmed or is_named_split:
                self._splits[parent / name] = parsed.split
            elif parsed.split == "test":
                self.unconfirmed.append(parent / name)
