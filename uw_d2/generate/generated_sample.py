"""A generated image with its labels, and its output files."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from uw_d2.annotations.formats.labelme import write_labelme
from uw_d2.annotations.instance_builders import build_mask_instance
from uw_d2.annotations.provenance import build_generated_name
from uw_d2.generate.consingan.training_crop import LabeledMask
from uw_d2.media.image_io import write_image
from uw_d2.structures.dataset import MODEL_LABELLED, Instance, Sample
from uw_d2.structures.types import ImageArray
from uw_d2.utils.file_io import hash_file


@dataclass(frozen=True)
class GeneratedSample:
    """The image number ``index`` that was generated from ``sources``."""

    sources: Sequence[Sample]
    index: int
    image: ImageArray
    retained_instances: Sequence[Instance]
    """The instances of the first source that are unchanged in ``image``."""
    new_masks: Sequence[LabeledMask]

    def write_files(self, output_directory: Path) -> None:
        """Write the image and any LabelMe file below ``output_directory``.

        An existing sample is not overwritten, since the user may have corrected it.
        """
        source_hashes = [hash_file(source.image) for source in self.sources]
        name = build_generated_name(self.sources[0].source, source_hashes, self.index)
        is_labeled = bool(self.retained_instances or self.new_masks)
        image_path = output_directory / ("train" if is_labeled else "unlabelled") / name
        if (image_path.with_suffix(".json") if is_labeled else image_path).exists():
            return
        write_image(image_path, self.image)
        if is_labeled:
            size = self.image.shape[0], self.image.shape[1]
            source_names = " and ".join(source.source.name for source in self.sources)
            description = f"{MODEL_LABELLED}, generated from {source_names}"
            new_instances = (
                build_mask_instance(label, mask.to_rle(size), size)
                for label, mask in self.new_masks
            )
            instances = [
                replace(instance, description=description)
                for instance in (*self.retained_instances, *new_instances)
                if instance
            ]
            write_labelme(image_path, size, instances)
