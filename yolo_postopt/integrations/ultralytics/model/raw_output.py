"""The tensors that a network returns, before they are decoded."""

from typing import Any

import numpy as np
import torch


def unwrap_predictions(output: Any) -> torch.Tensor:
    """Return the tensor with the boxes, of all that a network returns."""
    while isinstance(output, list | tuple):
        output = output[0]
    return output


def unwrap_prototypes(output: Any) -> torch.Tensor:
    """Return the mask prototypes of a segment model. A module nests them one level deeper than an export does."""
    return output[0][1] if isinstance(output[0], tuple) else output[1]


def round_corners_to_half(values: np.ndarray) -> None:
    """Round `xywh` boxes in place, so that their corners are numbers of half precision."""
    centers = values[:, :2]
    half_sizes = values[:, 2:4] / 2
    corners = np.stack([centers - half_sizes, centers + half_sizes])
    low, high = torch.from_numpy(corners).half().float().numpy()  # many times faster than NumPy's conversion
    values[:, :2] = (low + high) / 2
    values[:, 2:4] = high - low


def drop_low_confidence_anchors(
    output: torch.Tensor, class_count: int, min_score: float
) -> tuple[torch.Tensor, np.ndarray]:
    """Keep as many top anchors as any image has above `min_score`. Returns them on the host, and their indices."""
    top_scores = output[:, 4 : 4 + class_count].amax(1).float().nan_to_num(0)
    count = int((top_scores > min_score).sum(1).max())
    anchors = top_scores.topk(count, dim=1, sorted=False).indices.sort(dim=1).values
    kept = output.gather(2, anchors[:, None].expand(-1, output.shape[1], -1)).float()
    packed = torch.cat([kept, anchors[:, None].float()], dim=1).cpu()
    return packed[:, :-1], packed[:, -1].long().numpy()
