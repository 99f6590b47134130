from itertools import combinations

import numpy as np

from uw_d2.media.valid_region import find_largest_rectangle


def test_largest_rectangle_equals_that_of_exhaustive_search():
    for mask in np.random.default_rng(0).random((30, 6, 7)) < 0.75:
        windows = [
            mask[top:bottom, left:right]
            for top, bottom in combinations(range(7), 2)
            for left, right in combinations(range(8), 2)
        ]
        rectangle = mask[find_largest_rectangle(mask)]
        assert rectangle.all()
        assert rectangle.size == max(window.size for window in windows if window.all())
