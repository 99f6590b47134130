"""The size and training schedule of a generator."""

import math
from dataclasses import dataclass

from uw_d2.structures.types import Size

_COARSEST_SHORT_EDGE = 25


@dataclass(frozen=True)
class Preset:
    """ConSinGAN's hyperparameters.

    ``repr(preset)`` is hashed into the generator's file name, so renaming this class or a field
    causes every existing generator to be trained again.
    """

    window: int
    """The maximum height and width of the training crop, in pixels."""
    longest_side: int
    """The long edge of the generator's output. If below the crop's, patch refinement upsamples."""
    width: int
    """The number of feature channels."""
    iterations: tuple[int, ...]
    """The iteration count of each stage."""
    rate: float = 5e-4
    """The learning rate."""
    lower_rate: float = 0.1
    """The factor on the learning rate of a block, relative to the block of the next stage."""
    critic_steps: int = 3
    """The number of critic updates per iteration."""

    def compute_stage_sizes(self, crop_size: Size) -> list[Size]:
        """Return each stage's height and width for ``crop_size``; most stages are coarse."""
        scale = min(self.longest_side / max(crop_size), 1)
        final_size = _scale_size(crop_size, scale)
        last_stage = len(self.iterations) - 1
        ratio = min(_COARSEST_SHORT_EDGE / min(final_size), 1) ** (1 / last_stage)
        exponents = [
            (last_stage - 1) * math.log(last_stage - stage) / math.log(last_stage) + 1
            for stage in range(last_stage)
        ]
        return [*(_scale_size(final_size, ratio**exponent) for exponent in exponents), final_size]


def _scale_size(size: Size, scale: float) -> Size:
    # Rounded first, or 25.000000001 would become 26.
    return math.ceil(round(scale * size[0], 6)), math.ceil(round(scale * size[1], 6))


PRESETS = {
    "fast": Preset(224, 48, 32, (500, 250, 200), critic_steps=2),
    "paper": Preset(250, 250, 64, (2000,) * 6),
}
