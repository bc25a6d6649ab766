"""The kernels in plain torch, a chunk of columns at a time: for any device, and to check others."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from ddp_byz.kernels.rows import Rows

CHUNK_VALUES = 1 << 21


def combine(rows: Rows, mix: np.ndarray | None, out: torch.Tensor) -> None:
    """`out = mix @ rows`. A row of zero weight is not read, so it may hold NaN.

    No mix stands for the rows themselves, and a single result fills every row of `out`.
    A row of `out` may be among the rows, if no other row of `out` has weight on it.
    """
    for columns, values in _chunks(rows, mix):
        out[:, columns] = values


def order_mean(
    rows: Rows, mix: np.ndarray | None, count: int, statistic: str, out: torch.Tensor
) -> None:
    """Per column of `mix @ rows`, the mean of the middle `count` values.

    With `nearest`, of the `count` values nearest the median; ties go to the first row.
    NaN counts as +inf.
    """
    nearest = statistic == "nearest"
    for columns, values in _chunks(rows, mix):
        n = len(values)
        values = values.masked_fill(values.isnan(), torch.inf)
        ranked = values.sort(dim=0).values
        if nearest:
            median = (ranked[(n - 1) // 2] + ranked[n // 2]) / 2
            order = (values - median).abs().argsort(dim=0, stable=True)
            kept = values.gather(0, order[:count]) + 0 * median
        else:
            kept = ranked[(n - count) // 2 :][:count]
        out[0, columns] = kept.mean(dim=0)


def moments(rows: Rows, out: torch.Tensor) -> None:
    """Per column, the mean and the standard deviation (over n - 1; zero for one row)."""
    for columns, values in _chunks(rows):
        out[0, columns] = values.mean(dim=0)
        out[1, columns] = values.std(dim=0, correction=min(1, len(values) - 1))


def gram(rows: Rows, anchor: int | None) -> np.ndarray:
    """All inner products, in float64. Every row but `anchor` has that row subtracted first."""
    total = np.zeros((len(rows.addresses),) * 2)
    for _, values in _chunks(rows):
        if anchor is not None:
            centre = values[anchor].clone()
            values -= centre
            values[anchor] = centre
        # Unlike a matrix product, this gives equal rows equal results, and so keeps ties.
        total += torch.stack([(values * row).sum(dim=1) for row in values]).cpu().numpy()
    return total


def measure(rows: Rows) -> np.ndarray:
    """For each row x, with p the last: |x|^2, <x, p> and |x - p|^2, as float64 of shape (3, n)."""
    total = np.zeros((3, len(rows.addresses)))
    for _, x in _chunks(rows):
        total += torch.stack([x * x, x * x[-1], (x - x[-1]) ** 2]).sum(dim=2).cpu().numpy()
    return total


def fill(value: float, out: torch.Tensor) -> None:
    out.fill_(value)


def noise(seeds: Sequence[int], kind: str, size: int, start: int, out: torch.Tensor) -> None:
    """For each seed, a row: from `start` on, torch's draw of `size` normal or uniform values."""
    generator, width = torch.Generator(out.device), out.shape[1]
    for seed, row in zip(seeds, out, strict=True):
        drawn = row if width == size else out.new_empty(size)
        getattr(drawn, f"{kind}_")(generator=generator.manual_seed(seed))
        if drawn is not row:
            row.copy_(drawn[start : start + width])


def _chunks(rows: Rows, mix: np.ndarray | None = None) -> Iterator[tuple[slice, torch.Tensor]]:
    widest = torch.float32 if rows.device.type == "mps" else torch.float64
    views = rows.views()
    step = max(1, CHUNK_VALUES // max(len(views), 0 if mix is None else len(mix)))
    for start in range(0, rows.width, step):
        columns = slice(start, start + step)
        values = torch.stack([row[columns] for row in views]).to(widest)
        if mix is not None:
            weights = values.new_tensor(mix)
            values = torch.stack([row[row != 0] @ values[row != 0] for row in weights])
        yield columns, values
