"""Applying split declarations to the samples of any format."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import filterfalse, pairwise
from pathlib import Path

from uw_d2.annotations.diagnostics import Diagnostics
from uw_d2.annotations.file_index import TABLE_SUFFIXES, FileIndex
from uw_d2.annotations.name_index import NameIndex
from uw_d2.annotations.split_lists import Priority, SplitDeclaration
from uw_d2.annotations.split_names import SPLITS, TRAINVAL, parse_split_name
from uw_d2.annotations.split_tables import SplitList
from uw_d2.errors import format_count
from uw_d2.structures.dataset import SplitSample

_IMAGE_SET_PRIORITIES = (Priority.IMAGE_SET, Priority.SECONDARY_IMAGE_SET)


@dataclass(frozen=True)
class _Partition:
    """A declaration, resolved to the split of each file that it lists."""

    declaration: SplitDeclaration
    splits: dict[Path, str]
    split_names: frozenset[str]

    def excludes_unlisted(self, inferred_split: str | None) -> bool:
        """Return whether an unlisted image is skipped, given the split in its path."""
        priority = self.declaration.priority
        if inferred_split in (None, TRAINVAL) or priority in _IMAGE_SET_PRIORITIES:
            return "train" in self.split_names
        return priority == Priority.YAML and inferred_split in self.split_names


def infer_file_splits(
    file: Path, split_samples: list[SplitSample], file_index: FileIndex
) -> list[SplitSample]:
    """Complete the splits of ``split_samples``, which the annotation ``file`` has for many images.

    The path of ``file`` decides first, then the split in each pair, then the image's directory. A
    file that is passed on its own has splits only if its images are in several.
    """
    directory_split, name_split = (
        file_index.find_split(file),
        file_index.parse_file_name(file).split,
    )
    inner_splits = [split or file_index.find_split(x.source) for split, x in split_samples]
    has_subsets = len({split for split, _ in split_samples}) > 1
    splits: Sequence[str | None]
    if not file_index.is_directory:
        is_split = name_split in (None, TRAINVAL) and len(set(inner_splits)) > 1
        splits = inner_splits if is_split else [None] * len(inner_splits)
    elif directory_split in ("val", "test"):
        splits = [directory_split] * len(inner_splits)
    elif name_split in SPLITS and not has_subsets:
        splits = [name_split] * len(inner_splits)
    else:
        splits = [split or name_split or directory_split for split in inner_splits]
    return [(split, sample) for split, (_, sample) in zip(splits, split_samples, strict=True)]


def infer_stem_splits(
    split_samples: list[SplitSample], diagnostics: Diagnostics
) -> list[SplitSample]:
    """Take the splits from names like ``val_12.jpg``, if no sample has any other split."""
    if any(split or not parse_split_name(x.source.stem).split for split, x in split_samples):
        return split_samples
    names = [parse_split_name(sample.source.stem) for _, sample in split_samples]
    assigned = [(name.split, x) for name, (_, x) in zip(names, split_samples, strict=True)]
    words = {tuple(filterfalse(str.isdecimal, name.qualifiers)) for name in names}
    if len(words) > 1 or not {name.split for name in names} > {"train"}:
        return split_samples
    diagnostics.warnings.append(
        f"The splits are read from the images' names, such as {assigned[0][1].source.name}."
    )
    return assigned


def assign_splits(
    split_samples: list[SplitSample],
    declarations: Sequence[SplitDeclaration],
    file_index: FileIndex,
    diagnostics: Diagnostics,
) -> list[SplitSample]:
    """Return ``split_samples`` with the splits that ``declarations`` give them.

    A listed image takes the split of its list. An unlisted one keeps the split of its directory or
    annotation file, or is skipped; see ``_Partition.excludes_unlisted``.
    """
    if not declarations:
        return split_samples
    inferred_splits = {sample.source: split for split, sample in split_samples}
    partitions_by_file = _resolve_declarations(
        declarations, inferred_splits, file_index, diagnostics
    )
    assigned: list[SplitSample] = []
    unlisted, moved, conflicts = defaultdict(list), defaultdict(list), {}
    for inferred_split, sample in split_samples:
        partitions = partitions_by_file.get(sample.source, [])
        listed = {
            partition.splits[sample.source]: partition.declaration.file
            for partition in partitions
            if sample.source in partition.splits
        }
        split = inferred_split
        if len(listed) > 1:
            conflicts[tuple(sorted(listed.values()))] = sample.source, list(listed), inferred_split
        elif listed:
            ((split, file),) = listed.items()
            if inferred_split in ("val", "test") and split != inferred_split:
                moved[file].append(f"{sample.source} from {inferred_split} to {split}")
        elif partition := next((x for x in partitions if x.excludes_unlisted(split)), None):
            unlisted[partition.declaration.file].append(sample.source)
            continue
        assigned.append((split, sample))

    for file, sources in unlisted.items():
        diagnostics.warnings.append(
            f"Skipped {format_count(len(sources), 'annotated image')} that neither {file} nor a "
            f"list next to it assigns to a split, such as {sources[0]}."
        )
    for file, moves in moved.items():
        diagnostics.warnings.append(
            f"{file} and its sibling lists override the split that is in the path of "
            f"{format_count(len(moves), 'image')}, such as {moves[0]}."
        )
    for files, (source, splits, inferred_split) in conflicts.items():
        message = (
            f"{' and '.join(map(str, files))} disagree: {source} is in {' and '.join(splits)}."
        )
        if inferred_split:
            diagnostics.warnings.append(f"{message} The split in its path is used.")
        else:
            diagnostics.errors.append(f"{message} Keep one set of split files in the dataset.")
    return assigned


def _resolve_declarations(
    declarations: Sequence[SplitDeclaration],
    inferred_splits: dict[Path, str | None],
    file_index: FileIndex,
    diagnostics: Diagnostics,
) -> dict[Path, list[_Partition]]:
    """Return the partitions that apply to each sample source in ``inferred_splits``."""
    files_by_parent = defaultdict(list)
    for file in dict.fromkeys([*inferred_splits, *file_index.images]):
        files_by_parent[file.parent].append(file)
    files_by_scope: dict[Path, list[Path]] = defaultdict(list)
    for parent, files in files_by_parent.items():
        for scope in (parent, *parent.parents):
            files_by_scope[scope] += files
    get_name_index = cache(lambda scope: NameIndex(files_by_scope[scope]))

    partitions: dict[Path, list[_Partition]] = defaultdict(list)
    for declaration in sorted(declarations, key=lambda x: x.priority, reverse=True):
        members: dict[str, set[Path]] = defaultdict(set)
        for directory, split in declaration.directories:
            members[split].update(files_by_scope[directory])
        messages = Diagnostics()
        # Lists are often in a directory of their own, or outside the images' directory.
        scopes = [declaration.scope, *declaration.scope.parents]
        for scope in scopes:
            for rows in declaration.lists:
                name_index, allows_groups = (
                    get_name_index(scope),
                    declaration.priority == Priority.LIST,
                )
                _match_rows(rows, name_index, inferred_splits, members, allows_groups, messages)
            if members or len(files_by_scope[scope]) == len(files_by_scope[scopes[-1]]):
                break
        sources = [file for file in files_by_scope[scope] if file in inferred_splits]
        sources = [
            file
            for file in sources
            if not partitions[file]
            or partitions[file][0].declaration.priority == declaration.priority
        ]
        # CVAT names the only list of a task `train.txt`, whichever split the task is.
        is_task_list = len(members) == 1 and file_index.find_split(declaration.file) in SPLITS[1:]
        if not sources or is_task_list:
            continue
        listed_splits = set(members)
        splits = _remove_overlaps(members, declaration.file, messages)
        is_leak = listed_splits == {"train"} or (
            not listed_splits
            and not any(inferred_splits[file] for file in sources)
            and _is_intended_as_splits(declaration, bool(files_by_scope[declaration.scope]))
        )
        for rows in declaration.lists if declaration.priority >= Priority.LIST else ():
            if missing := set(rows.splits) - {None, *listed_splits}:
                report = messages.errors if is_leak else messages.warnings
                report.append(
                    f"{rows.file}: none of its entries for {min(filter(None, missing))} names an "
                    "image of the dataset. Correct them, or remove the file."
                )
        diagnostics.errors += messages.errors
        diagnostics.warnings += messages.warnings
        partition = _Partition(declaration, splits, frozenset(splits.values()))
        for file in sources if splits else ():
            partitions[file].append(partition)
    return partitions


def _is_intended_as_splits(declaration: SplitDeclaration, has_images: bool) -> bool:
    """Return whether lists that match no image are mistaken, as opposed to unrelated logs.

    Args:
        has_images: Whether there are images in or below the directory of the lists.
    """
    name = "/".join(declaration.file.parts[-2:]).lower()
    if len(declaration.lists) > 1:
        return has_images or "split" in name or "list" in name
    return "split" in declaration.file.stem.lower()


def _match_rows(
    rows: SplitList,
    name_index: NameIndex,
    inferred_splits: dict[Path, str | None],
    members: dict[str, set[Path]],
    allows_groups: bool,
    diagnostics: Diagnostics,
) -> None:
    """Add the files that ``rows`` name to ``members``, using the column that names the most.

    Args:
        allows_groups: Whether entries may name dives or videos, if none names an image.
    """
    directory = rows.file.parent
    find_files = partial(name_index.find_files, directory=directory)
    find_aliased_files = partial(name_index.find_aliased_files, directory=directory)
    finders: list[Callable[[str], list[Path]]] = [find_files, find_aliased_files]
    for find in finders + [name_index.find_group] * allows_groups:
        columns = [{x: files for x in set(cells) if (files := find(x))} for cells in rows.columns]
        if any(columns):
            break
    else:
        return
    index = max(range(len(columns)), key=lambda x: (len(columns[x]), sum(map(len, columns[x]))))
    is_grouped, distinct_cells = find not in finders, set(rows.columns[index])
    if find is find_files:
        unmatched_cells = filter(str.isdecimal, distinct_cells - columns[index].keys())
        columns[index] |= {x: files for x in unmatched_cells if (files := find_aliased_files(x))}
    elif 2 * len(columns[index]) < len(distinct_cells):
        return  # A few numbers in an unrelated table match by chance.
    entries = list(zip(rows.columns[index], rows.splits, strict=True))
    has_header = rows.file.suffix.lower() in TABLE_SUFFIXES
    if unknown := [x for x, split in entries[has_header:] if split and x not in columns[index]]:
        diagnostics.warnings.append(
            f"{rows.file}: found no image for {len(unknown):,} of its entries, such as "
            f"{unknown[0]!r}. Check that no held-out image is misspelled."
        )
    for cell, split in entries:
        files = columns[index].get(cell, [])
        if not (files and split):
            continue
        split = "train" if split == TRAINVAL else split
        if is_grouped:
            members[split].update(files)
            continue
        if len(files) > 1:
            files = [file for file in files if file in inferred_splits] or files[:1]
            files = [file for file in files if inferred_splits.get(file) == split] or files
        # `train/a.jpg` and `test/a.jpg` are both candidates for the entry `a` of `val.txt`.
        if len(files) > 1:
            files = [file for file in files if inferred_splits[file] != "test"] or files
        if len(files) > 1 and any(files[0] in members[x] for x in members if x != split):
            diagnostics.errors.append(
                f"{rows.file}: the entry {cell!r} is ambiguous: it matches {files[0]} and "
                f"{files[1]}. Add the directory to each entry."
            )
            return
        members[split].update(files)


def _remove_overlaps(
    members: dict[str, set[Path]], file: Path, diagnostics: Diagnostics
) -> dict[Path, str]:
    """Return one split per file. The later split wins, unless that would empty the earlier one."""
    members["train"] |= members.pop(TRAINVAL, set())
    for first, second in (*pairwise(SPLITS), SPLITS[::2]):
        if shared := members[first] & members[second]:
            kept, removed = (first, second) if shared == members[first] else (second, first)
            members[removed] -= shared
            diagnostics.warnings.append(
                f"{file}: {first} and {second} share {format_count(len(shared), 'image')}, such "
                f"as {min(shared)}. They are used only in {kept}."
            )
    return {path: split for split, paths in members.items() for path in paths}
