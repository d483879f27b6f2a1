"""Round a matrix so that its output changes least.

With E the error of the weights, the loss is trace(G E H E^T): H is the Hessian, the second moment of the layer's
inputs, and G says how much each direction of its output matters. Write H = R R^T with R upper triangular. Column j
of E R depends only on the columns of E up to j, so each column can be rounded to cancel what those before it left.
That is GPTQ's error feedback (Frantar et al., 2022). Here it goes a block of columns at a time, and runs through each
block once for every candidate scale, keeping the best.

With a G, errors also pass down the rows, from one strip of rows to the next (as in YAQA, Tseng et al., 2025). A strip
can take a block once the strip above has, so the work moves as a diagonal front, one batched step for each diagonal.

Every tensor has a leading dimension of independent matrices, so that experts share the steps.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from narrowcast.calibration import grids
from narrowcast.formats.catalog import Format, ceil_div
from narrowcast.formats.elements import encode
from narrowcast.formats.packing import pack
from narrowcast.formats.parts import Parts

_STRIPS = 64  # rows within a strip pass no error to each other


class Problem(NamedTuple):
    weight: Tensor  # [N, K], float32
    hessian: Tensor  # [K, K], positive definite
    pull: Tensor | None = None  # [N, K]: the error that the inputs bring to the output, times those inputs
    importance: Tensor | None = None  # G, [N, N], positive definite
    shared_amax: Tensor | None = None
    kept_scales: Tensor | None = None


def round_matrices(problems: list[Problem], format: Format) -> list[Parts]:
    """The problems have one shape, and all or none of them have each optional field."""
    (rows, columns), size, first = problems[0].weight.shape, grids.block_size(format), problems[0]
    height = rows if first.importance is None else ceil_div(rows, _STRIPS)
    fixed = [
        grids.fixed_scales(format, each.weight, each.hessian.diagonal(), each.shared_amax, each.kept_scales)
        for each in problems
    ]
    ordered = [_Ordered.of(each, units, size, height) for each, (_, units) in zip(problems, fixed, strict=True)]
    values, codes = _sweep(ordered, format)
    results = []
    for each, (scale, _), its_values, its_codes in zip(ordered, fixed, values, codes, strict=True):
        back = each.row_order.argsort()[:rows]
        elements = encode(its_values[back][:, each.column_order.argsort()[:columns]], format.element)
        scales = scale if format.scale_type == "float32" else its_codes[back][:, each.block_order.argsort()]
        packed = pack(elements, format.element.bits)
        results.append(Parts(format, (rows, columns), packed, scales, scale if format.has_global_scale else None))
    return results


class _Ordered(NamedTuple):
    """A problem padded to whole blocks and strips, with what matters most first: the rest can still make up for it."""

    row_order: Tensor
    block_order: Tensor
    column_order: Tensor
    weight: Tensor
    units: Tensor
    across: Tensor  # [blocks, K, size]: what each earlier column's error adds to a block's targets
    within: Tensor  # [blocks, size, size]: R's diagonal blocks
    down: Tensor | None  # [strips, N, height]: as `across`, for rows

    @staticmethod
    def of(problem: Problem, units: Tensor, size: int, height: int) -> "_Ordered":
        rows, columns = problem.weight.shape
        padding = (0, -columns % size, 0, -rows % height)
        energy = F.pad(problem.hessian.diagonal(), padding[:2]).view(-1, size)
        block_order = energy.sum(1).argsort(descending=True, stable=True)
        inside = energy[block_order].argsort(dim=1, descending=True, stable=True)
        column_order = (inside + size * block_order.unsqueeze(1)).flatten()
        row_order, down = torch.arange(rows, device=units.device), None
        if problem.importance is not None:
            row_order = F.pad(problem.importance.diagonal(), padding[2:]).argsort(descending=True, stable=True)
            down, _ = _feedback(_upper_root(problem.importance, row_order), height)

        root = _upper_root(problem.hessian, column_order)
        weight = F.pad(problem.weight, padding)[row_order][:, column_order]
        if problem.pull is not None:  # least squares: add pull H^-1
            pull = F.pad(problem.pull, padding)[row_order][:, column_order]
            pull = torch.linalg.solve_triangular(root.mT, pull, upper=False, left=False)
            weight += torch.linalg.solve_triangular(root, pull, upper=True, left=False)
        units = F.pad(units, (0, 0, *padding[2:]), value=1.0)[row_order][:, block_order]
        return _Ordered(row_order, block_order, column_order, weight, units, *_feedback(root, size), down)


def _upper_root(matrix: Tensor, order: Tensor) -> Tensor:
    """R, for R R^T = the matrix in that order. Indices past its end are independent padding."""
    backwards, extra = order.flip(0), len(order) - len(matrix)
    matrix = F.pad(matrix, (0, extra, 0, extra)) if extra else matrix
    matrix = matrix[backwards.unsqueeze(1), backwards]
    matrix.diagonal().add_(backwards >= len(order) - extra)
    while (factored := torch.linalg.cholesky_ex(matrix)).info:  # rounding can leave it short of positive definite
        if not matrix.isfinite().all() or not (matrix.diagonal() > 0).all():
            raise AssertionError("a damped Hessian is finite, with a positive diagonal")
        matrix.diagonal().mul_(1.1)
    root: Tensor = factored.L.flip(0, 1)
    return root


def _feedback(root: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Each block of R's columns over its diagonal block, with that block zeroed; and the diagonal blocks."""
    root, count = root.contiguous(), len(root) // size
    every = torch.arange(count, device=root.device)
    diagonal = root.view(count, size, count, size)[every, :, every]
    identity = torch.eye(size, device=root.device).expand_as(diagonal)
    ratios = root.view(-1, count, size).transpose(0, 1) @ torch.linalg.solve_triangular(diagonal, identity, upper=True)
    ratios.view(count, count, size, size)[every, every] = 0
    return ratios, diagonal


def _sweep(ordered: list[_Ordered], format: Format) -> tuple[Tensor, Tensor]:
    """The elements' values and the blocks' scale bytes."""

    def stacked(field: str) -> Tensor:
        tensors: list[Tensor] = [getattr(each, field) for each in ordered]
        return tensors[0].unsqueeze(0) if len(tensors) == 1 else torch.stack(tensors)

    across, within = stacked("across"), stacked("within")
    count, blocks, _, size = across.shape
    # Strips are held last first, so that those on the front and their blocks are both slices.
    down = None if ordered[0].down is None else stacked("down").flip(1).mT
    strips = 1 if down is None else down.shape[1]
    weight = stacked("weight").view(count, strips, -1, blocks, size).flip(1)
    units = stacked("units").view(weight.shape[:-1]).flip(1)
    errors, codes = torch.zeros_like(weight), torch.zeros_like(units, dtype=torch.uint8)
    left_over = None if down is None else weight.new_zeros(count, blocks, strips, weight.shape[2], size)

    for step in range(blocks + strips - 1):
        start, stop, shift = max(0, step - strips + 1), min(blocks, step + 1), strips - 1 - step
        front = (slice(None), slice(start + shift, stop + shift), slice(None), slice(start, stop))
        its_weights, its_errors, its_units, its_codes = (_diagonal(t[front]) for t in (weight, errors, units, codes))
        earlier = errors[front[:2]].flatten(3)[..., : stop * size]
        targets = own_targets = its_weights + earlier @ across[:, start:stop, : stop * size]
        if down is not None and left_over is not None:
            targets = own_targets + down[front[:2]] @ left_over[:, start:stop].flatten(2, 3)
        rounded, values, chosen = _round_blocks(targets, within[:, start:stop], its_units, format)
        its_errors.copy_(its_weights - rounded)
        its_weights.copy_(values)  # they are not needed again
        its_codes.copy_(chosen)
        if left_over is not None:
            at = torch.arange(start, stop, device=weight.device)
            left_over[:, at, step - at] = own_targets - rounded
    return weight.flip(1).view(count, -1, blocks * size), codes.flip(1).view(count, -1, blocks)


def _diagonal(cells: Tensor) -> Tensor:
    """A view of [count, n, height, n, ...] as [count, n, height, ...]."""
    return cells.diagonal(dim1=1, dim2=3).movedim(-1, 1)


def _round_blocks(targets: Tensor, roots: Tensor, units: Tensor, format: Format) -> tuple[Tensor, Tensor, Tensor]:
    """Round [..., rows, size] with the best scale for each row: the result, its elements and the scales' bytes."""
    shape = targets.shape
    targets, roots = targets.flatten(0, 1).mT.contiguous(), roots.flatten(0, 1)
    amax = targets.abs().amax(1, keepdim=True)
    codes, scales = grids.candidates(format, amax, units.flatten(0, 1).unsqueeze(1))
    pivots = roots.diagonal(dim1=1, dim2=2).unsqueeze(-1)
    feedback = (roots.mT / pivots).contiguous()
    errors = targets.new_zeros(*targets.shape[:2], scales[0].numel())
    by_candidate = errors.view(*targets.shape[:2], *scales.shape[1:])
    losses = torch.zeros_like(scales)
    costs = pivots / amax.clamp(min=1e-35)  # relative, so that no square leaves float32's range
    for column, (target, cost) in enumerate(zip(targets.split(1, 1), costs.split(1, 1), strict=True)):
        wanted = torch.bmm(feedback[:, column : column + 1, :column], errors[:, :column]).view_as(scales).add_(target)
        rounded = grids.round_(wanted / scales, format.element).mul_(scales)
        torch.sub(target, rounded, out=by_candidate[:, column])
        losses.addcmul_(wanted.sub_(rounded).mul_(cost), wanted)
    best = losses.min(1, keepdim=True).indices
    scale = scales.gather(1, best)
    error = by_candidate.gather(2, best.unsqueeze(1).expand(-1, shape[-1], -1, -1)).squeeze(2)
    values = grids.round_((targets - error) / scale, format.element)
    return (values * scale).mT.reshape(shape), values.mT.reshape(shape), codes.gather(1, best).view(shape[:-1])
