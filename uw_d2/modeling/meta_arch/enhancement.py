"""Enhancement that cannot be skipped by accident."""

import torch

from uw_d2.data.dataset_mapper import ENHANCED, convert_image_to_tensor
from uw_d2.enhance import enhance
from uw_d2.errors import UserError
from uw_d2.structures.types import Record


class EnhancesInputs:
    """Mixin for meta-architectures: enhance each input that our mapper has not.

    A model trained on enhanced images is much worse on raw ones and gives no sign of it. With
    this, Detectron2's ``DefaultPredictor`` and test loader give the same results as ours.
    """

    enhancer: str
    input_format: str

    def enhance_inputs(self, inputs: list[Record]) -> list[Record]:
        """Return ``inputs`` with each ``image`` enhanced, unless the mapper has done that."""
        return [self._enhance_input(record) for record in inputs]

    def _enhance_input(self, record: Record) -> Record:
        applied = record.get(ENHANCED, "none")
        if applied == self.enhancer:
            return record
        if applied != "none":
            raise UserError(
                f"This model takes {self.enhancer!r} images, but was given {applied!r}."
            )
        image = record["image"].cpu()
        if image.is_floating_point():
            image = image.round().clamp(0, 255).to(torch.uint8)
        array = image.permute(1, 2, 0).numpy()
        rgb = enhance(array[..., ::-1] if self.input_format == "BGR" else array, self.enhancer)
        return record | {
            "image": convert_image_to_tensor(rgb, self.input_format),
            ENHANCED: self.enhancer,
        }
