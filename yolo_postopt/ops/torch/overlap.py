"""Pairwise overlaps. `first` is `(batch, M, 4 or 5)`, `second` is `(batch, N, 4 or 5)`, a result `(batch, M, N)`.

These functions are compiled to TorchScript inside loops, which cannot read a module's constants.
"""

import torch
from torch import Tensor


def _split_pair(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Return `(batch, values, M, 1)` and `(batch, values, 1, N)`, whose values broadcast against each other."""
    return first.transpose(1, 2).unsqueeze(3), second.transpose(1, 2).unsqueeze(2)


def _compute_aligned_overlaps(first: Tensor, second: Tensor, is_over_smaller: bool) -> Tensor:
    # Dividing by a power of two is exact, and keeps areas finite where a runtime computes in half precision.
    boxes, others = _split_pair(first / 64, second / 64)
    x1, y1, x2, y2 = boxes[:, 0], boxes[:, 1], boxes[:, 2], boxes[:, 3]
    other_x1, other_y1, other_x2, other_y2 = others[:, 0], others[:, 1], others[:, 2], others[:, 3]
    width = (torch.min(x2, other_x2) - torch.max(x1, other_x1)).relu()
    height = (torch.min(y2, other_y2) - torch.max(y1, other_y1)).relu()
    intersection = width * height
    area = ((x2 - x1) * (y2 - y1)).clamp(min=1e-7)
    other_area = ((other_x2 - other_x1) * (other_y2 - other_y1)).clamp(min=1e-7)
    if is_over_smaller:
        return intersection / torch.min(area, other_area)
    return intersection / (area + other_area - intersection)


def _compute_gaussians(boxes: Tensor) -> Tensor:
    """Return each oriented box's center, the three terms of its covariance, and the root of their determinant."""
    width, height = boxes[:, :, 2].relu(), boxes[:, :, 3].relu()
    cos, sin = boxes[:, :, 4].cos(), boxes[:, :, 4].sin()
    width_variance, height_variance = width * width / 12, height * height / 12
    xx = width_variance * cos * cos + height_variance * sin * sin
    yy = width_variance * sin * sin + height_variance * cos * cos
    xy = (width_variance - height_variance) * cos * sin
    return torch.stack([boxes[:, :, 0], boxes[:, :, 1], xx, yy, xy, width * height / 12], 2)


def _compute_rotated_overlaps(first: Tensor, second: Tensor, is_over_smaller: bool) -> Tensor:
    boxes, others = _split_pair(_compute_gaussians(first), _compute_gaussians(second))
    dx, dy = boxes[:, 0] - others[:, 0], boxes[:, 1] - others[:, 1]
    area, other_area = boxes[:, 5], others[:, 5]
    xx, yy, xy = boxes[:, 2] + others[:, 2], boxes[:, 3] + others[:, 3], boxes[:, 4] + others[:, 4]
    areas = area * other_area
    determinant = (xx * yy - xy * xy).relu()
    center_term = (xx * dy * dy + yy * dx * dx - 2 * xy * dx * dy) / (determinant + 1e-7) / 4
    distance = center_term + (determinant / (4 * areas + 1e-7) + 1e-7).log() / 2
    overlap = (1 - (1 - (-distance.clamp(min=1e-7)).exp() + 1e-7).sqrt()).relu()
    overlap = overlap * ((center_term < 6.25) & (areas > 0)).float()  # the Numba back end's maximum distance
    if is_over_smaller:
        smaller_area = torch.min(area, other_area).clamp(min=1e-7)
        return (overlap / (1 + overlap) * (area + other_area) / smaller_area).clamp(max=1.0)
    return overlap


def compute_overlaps(first: Tensor, second: Tensor, is_rotated: bool, is_over_smaller: bool = False) -> Tensor:
    """Return the IoU, which for oriented boxes is ProbIoU, or the intersection over the smaller box."""
    if is_rotated:
        return _compute_rotated_overlaps(first, second, is_over_smaller)
    return _compute_aligned_overlaps(first, second, is_over_smaller)


def match_pairs(first: Tensor, second: Tensor) -> Tensor:
    """Return whether each of `(batch, M)` ids equals each of `(batch, N)`."""
    return first.unsqueeze(2) == second.unsqueeze(1)


def order_pairs(first: Tensor, second: Tensor) -> Tensor:
    """Return whether each of `(batch, M)` ranks is less than each of `(batch, N)`."""
    return first.unsqueeze(2) < second.unsqueeze(1)


def compute_bounding_boxes(boxes: Tensor) -> Tensor:
    """Return the axis-aligned `xyxy` box around each oriented box."""
    width, height = boxes[:, :, 2], boxes[:, :, 3]
    cos, sin = boxes[:, :, 4].cos().abs(), boxes[:, :, 4].sin().abs()
    half_sizes = torch.stack([width * cos + height * sin, width * sin + height * cos], 2) / 2
    return torch.cat([boxes[:, :, :2] - half_sizes, boxes[:, :, :2] + half_sizes], 2)


def compute_distance_ratios(first: Tensor, second: Tensor, is_rotated: bool, normalizes_by_first: bool) -> Tensor:
    """Return the squared distance of the centers over the squared diagonal of the enclosing or of the first box."""
    if is_rotated:
        first, second = compute_bounding_boxes(first), compute_bounding_boxes(second)
    boxes, others = _split_pair(first / 64, second / 64)
    dx = (boxes[:, 0] + boxes[:, 2]) / 2 - (others[:, 0] + others[:, 2]) / 2
    dy = (boxes[:, 1] + boxes[:, 3]) / 2 - (others[:, 1] + others[:, 3]) / 2
    if normalizes_by_first:
        width, height = boxes[:, 2] - boxes[:, 0], boxes[:, 3] - boxes[:, 1]
    else:
        width = torch.max(boxes[:, 2], others[:, 2]) - torch.min(boxes[:, 0], others[:, 0])
        height = torch.max(boxes[:, 3], others[:, 3]) - torch.min(boxes[:, 1], others[:, 1])
    return (dx * dx + dy * dy) / (width * width + height * height + 1e-12)
