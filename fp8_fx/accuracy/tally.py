"""Running sums over the rows of two outputs, whose size does not depend on how many there are."""

import math

import torch
from torch import Tensor

_LOWEST, _DECADES, BINS_IN_A_DECADE = -12, 16, 50


class Distribution:
    """Of one error for each row."""

    def __init__(self) -> None:
        self.counts = torch.zeros(_DECADES * BINS_IN_A_DECADE, dtype=torch.int64, device="cpu")
        self.rows, self.total, self.squares, self.largest = 0, 0.0, 0.0, 0.0
        # Over sequences, with s the sum of one's errors and n their count: s², s·n and n².
        self.sequences, self.products = 0, torch.zeros(3, dtype=torch.float64, device="cpu")

    def add(self, errors: Tensor, sequences: Tensor) -> None:
        """`sequences` has the number of each row's sequence. Both are on the CPU."""
        self.rows += len(errors)
        self.total += float(errors.sum())
        self.squares += float(errors.square().sum())
        self.largest = float(errors.max().maximum(errors.new_tensor(self.largest)))  # NaN stays.
        places = (errors.log10().nan_to_num(math.inf) - _LOWEST) * BINS_IN_A_DECADE
        bins = places.clamp(0, len(self.counts) - 1).long()
        self.counts += bins.bincount(minlength=len(self.counts))
        sums, sizes = sequences.bincount(errors), sequences.bincount().double()
        self.sequences += int(sizes.count_nonzero())
        self.products += torch.stack([sums @ sums, sums @ sizes, sizes @ sizes])

    @property
    def mean(self) -> float:
        return self.total / self.rows

    @property
    def standard_error(self) -> float:
        """Tokens of a sequence err alike, so it is the larger of that by token and by sequence."""
        if self.rows < 2:
            return math.inf
        mean = self.mean
        spreads = [(self.squares - self.rows * mean * mean) * self.rows / (self.rows - 1)]
        if self.sequences > 1:
            squares, cross, sizes = self.products.tolist()
            spread = squares - 2 * mean * cross + mean * mean * sizes
            spreads.append(spread * self.sequences / (self.sequences - 1))
        return math.sqrt(max(*spreads, 0)) / self.rows

    def quantile(self, share: float) -> float:
        """Rounded up to the end of its bin, which is within 5%."""
        index = int((self.counts.cumsum(0) < math.ceil(share * self.rows)).sum())
        return min(self.largest, edge(index + 1))

    def histogram(self, width: int = 10) -> list[tuple[float, int]]:
        """The start and the count of each run of `width` bins, from the first to the last used."""
        counts = self.counts.view(-1, width).sum(1)
        used = counts.nonzero().flatten().tolist()
        return [(edge(at * width), int(counts[at])) for at in range(used[0], used[-1] + 1)]


def edge(index: int) -> float:
    return 10 ** (_LOWEST + index / BINS_IN_A_DECADE)
