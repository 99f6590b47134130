"""Reading VIAME CSV files as samples, on the images of a directory or the frames of a video."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path, PureWindowsPath

from uw_d2.annotations.diagnostics import Diagnostics
from uw_d2.annotations.documents import iterate_documents
from uw_d2.annotations.file_index import FileIndex
from uw_d2.annotations.formats.viame import ViameRow, ViameTable, read_viame_table
from uw_d2.annotations.formats.viame_media import (
    UNFINISHED_SUFFIX,
    VideoFinder,
    get_reference_path,
    is_overlay,
    list_images,
    map_to_latest_versions,
    read_media_reference,
)
from uw_d2.annotations.image_resolver import ImageResolver
from uw_d2.annotations.instance_builders import (
    build_box_instance,
    build_mask_instance,
    describe_declared_score,
)
from uw_d2.annotations.split_assignment import infer_file_splits
from uw_d2.annotations.video_frames import extract_frames
from uw_d2.errors import UserError, format_count
from uw_d2.media.image_io import is_video, read_image_size
from uw_d2.structures.dataset import Instance, Sample, SplitSample
from uw_d2.structures.masks import Segmentation, convert_to_rle, merge_rles, subtract_rle
from uw_d2.structures.types import Size


def read_viame(
    file_index: FileIndex, resolver: ImageResolver, has_other_labels: bool, diagnostics: Diagnostics
) -> Iterator[SplitSample]:
    """Yield the samples of the VIAME CSV files in ``file_index``. Errors go to ``diagnostics``.

    Args:
        has_other_labels: Whether another format has samples. If so, the output of ``predict`` and
            ``survey`` is skipped unless DIVE exported it.
    """
    documents = iterate_documents(file_index.get_files(".csv"), read_viame_table, diagnostics)
    tables = {file: table for file, table in documents if table}
    latest_versions, video_finder = map_to_latest_versions(tables), VideoFinder(file_index)
    table_counts = Counter(file.parent for file in set(latest_versions.values()))
    image_sets: dict[Path, tuple[list[Sample], list[Path]]] = {}
    for file, table in tables.items():
        if (latest := latest_versions[file]) != file:
            diagnostics.warnings.append(f"{file}: skipped in favor of {latest.name}.")
            continue
        if has_other_labels and not table.is_dive_export and get_reference_path(file).exists():
            diagnostics.warnings.append(
                f"{file}: skipped, since it has predictions. To use them, pass it or its directory."
            )
            continue
        if table.unused_tokens:
            tokens = ", ".join(sorted(table.unused_tokens))
            diagnostics.warnings.append(f"{file}: its cells of kind {tokens} are not used.")
        with diagnostics.catch_parse_errors(file):
            media = read_media_reference(file)
            name = next((row.file_name for row in table.rows if row.file_name), "")
            names_video = is_video(Path(name)) or table.has_timestamps
            if not media and (names_video or not name):
                media = video_finder.find_chapters(file, name, table_counts[file.parent] == 1)
            if media and is_video(media[0]):
                # The file is named after its video, and `tank test.mp4` declares no split.
                samples = _read_video_samples(file, table, media, diagnostics)
                yield from ((file_index.find_split(file, x.source), x) for x in samples)
            elif names_video:
                raise UserError(
                    "its video is missing. Put it next to the video, and name it after that, as "
                    "in dive.csv for dive.mp4."
                )
            else:
                image_sets[file] = _read_image_samples(file, table, media, resolver, diagnostics)
    # If tables share a directory, as `train.csv` and `val.csv` do, none owns an image without rows.
    claim_counts = Counter(image for _, images in image_sets.values() for image in images)
    claim_counts.update(x.image for annotated, _ in image_sets.values() for x in annotated)
    for file, (annotated, images) in image_sets.items():
        empty = _read_empty_samples(file, [x for x in images if claim_counts[x] == 1], diagnostics)
        yield from infer_file_splits(file, [(None, x) for x in annotated + empty], file_index)


def _read_video_samples(
    file: Path, table: ViameTable, chapters: Sequence[Path], diagnostics: Diagnostics
) -> Iterator[Sample]:
    video = chapters[0]
    if not table.frame_rate:
        raise UserError(
            f"does not state the frame rate at which column 3 counts the frames of {video}. Add "
            "DIVE's annotation rate below the header, in a line such as `# metadata,fps: 5`."
        )
    rows_by_index = defaultdict(list)
    for row in table.rows:
        rows_by_index[row.frame_index].append(row)
    images = extract_frames(chapters, table.frame_rate, rows_by_index)
    if missing_indices := rows_by_index.keys() - images.keys():
        index = min(missing_indices)
        raise UserError(
            f"line {rows_by_index[index][0].line_number}: {video} has no frame {index} at "
            f"{table.frame_rate:g} fps. Check that this is the annotated video, and `fps`."
        )
    if not images:
        diagnostics.warnings.append(f"{file}: has no rows, so no frame of {video} is used.")
    for index, image in sorted(images.items()):
        source = video.with_name(f"{video.stem}_frame{index:06d}.jpg")
        yield _build_sample(file, image, source, rows_by_index[index], diagnostics)


def _read_image_samples(
    file: Path,
    table: ViameTable,
    referenced_images: list[Path],
    resolver: ImageResolver,
    diagnostics: Diagnostics,
) -> tuple[list[Sample], list[Path]]:
    """Return the samples of the images with rows, and the other images of the set."""
    names = list(dict.fromkeys(row.file_name for row in table.rows if row.file_name))
    images_by_name = _resolve_names(file, names, referenced_images, resolver, diagnostics)
    directories = sorted({image.parent for image in images_by_name.values()}) or [file.parent]
    images = referenced_images or [x for path in directories for x in list_images(path)]
    if not images or is_overlay(images[0]):
        if not table.rows:
            diagnostics.warnings.append(f"{file}: skipped, since it has no rows.")
            return [], []
        raise UserError("its images or its video are missing. Put it in their directory.")

    rows_by_image, misnumbered_rows = defaultdict(list), []
    for row in table.rows:
        indexed_image = images[row.frame_index] if row.frame_index < len(images) else None
        if not (row.file_name or indexed_image):
            raise UserError(
                f"line {row.line_number}: column 3 is {row.frame_index}, but {images[0].parent} "
                f"has {format_count(len(images), 'image')} and no video with this file's stem."
            )
        if image := images_by_name.get(row.file_name) if row.file_name else indexed_image:
            rows_by_image[image].append(row)
            misnumbered_rows += [row] * (image != indexed_image)
    if misnumbered_rows:
        diagnostics.warnings.append(
            f"{file}: in {format_count(len(misnumbered_rows), 'row')}, from line "
            f"{misnumbered_rows[0].line_number}, column 3 is not the index of the named image in "
            "natural order. The name is used, but DIVE would show those rows on other images."
        )
    samples = []
    for image, rows in rows_by_image.items():
        with diagnostics.catch_parse_errors(image):
            samples.append(_build_sample(file, image, image, rows, diagnostics))
    if file.stem.endswith(UNFINISHED_SUFFIX):
        return samples, []
    return samples, [image for image in images if image not in rows_by_image]


def _resolve_names(
    file: Path,
    names: list[str],
    referenced_images: list[Path],
    resolver: ImageResolver,
    diagnostics: Diagnostics,
) -> dict[str, Path]:
    if not referenced_images:
        images = resolver.resolve_names(file, names, diagnostics)
        return {name: image for name, image in zip(names, images, strict=True) if image}
    images_by_name = {image.name: image for image in referenced_images}
    if unknown_names := [x for x in names if PureWindowsPath(x).name not in images_by_name]:
        raise UserError(
            f"names the image {unknown_names[0]!r}, which was not an input in "
            f"{referenced_images[0].parent}. Move this file into the directory of its images."
        )
    return {name: images_by_name[PureWindowsPath(name).name] for name in names}


def _read_empty_samples(file: Path, images: list[Path], diagnostics: Diagnostics) -> list[Sample]:
    samples = []
    for image in images:
        try:
            samples.append(Sample(image, read_image_size(image), (), image))
        except UserError as error:  # It has no row because the detector could not read it either.
            diagnostics.warnings.append(f"Skipped {error}")
    if samples:
        diagnostics.warnings.append(
            f"{file}: has no row for {format_count(len(samples), 'image')}, such as "
            f"{samples[0].image}, which in VIAME means no instances. Move any image that was not "
            "reviewed to another directory."
        )
    return samples


def _build_sample(
    file: Path, image: Path, source: Path, rows: Sequence[ViameRow], diagnostics: Diagnostics
) -> Sample:
    size, instances = read_image_size(image), []
    for row in rows:
        if diagnostics.is_instance_label(row.label, file):
            instance = _build_instance(row, size)
            instances += diagnostics.keep_or_warn(instance, file, f"line {row.line_number}")
    return Sample(image, size, tuple(instances), source)


def _build_instance(row: ViameRow, size: Size) -> Instance | None:
    description = describe_declared_score(row.score)
    if not row.parts:
        return build_box_instance(row.label, row.box, size, description=description)
    segmentation: Segmentation = [rings[0] for rings in row.parts]
    if any(len(rings) > 1 for rings in row.parts):
        segmentation = merge_rles(
            [
                subtract_rle(convert_to_rle([exterior], size), convert_to_rle(holes, size))
                if holes
                else convert_to_rle([exterior], size)
                for exterior, *holes in row.parts
            ]
        )
    return build_mask_instance(row.label, segmentation, size, description=description)
