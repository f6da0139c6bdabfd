"""The total weight of each class, which `balanced` divides its rows by."""

import torch
from torch import Tensor

from .._inputs.layout import totals_by_tag
from .._inputs.request import Request


def class_totals(request: Request, labels: Tensor) -> Tensor:
    """For each of the (Q, M) labels, the weight of its class among the rows its query may use."""
    count = request.options.num_classes or 0
    classes = request.targets.block().long()
    weights = classes.new_ones((), dtype=torch.float64)
    for column in (request.weights, request.mask):
        weights = weights if column is None else weights * column.block().double()
    classes, weights = torch.broadcast_tensors(classes, weights)
    key_tags, query_tags = request.key_tags, request.query_tags
    if key_tags is not None and query_tags is not None and len(classes) > 1:
        weights, key_tags = weights * (key_tags != query_tags[:, None]), None

    totals = weights.new_zeros(len(classes), count).scatter_add(1, classes, weights)
    totals = totals.gather(1, labels) if len(totals) > 1 else totals[0, labels]
    if key_tags is None or query_tags is None:
        return totals
    # Take off the rows that share a query's tag, by tagging each with its pair of tag and class.
    distinct, inverse = query_tags.unique(return_inverse=True)
    hidden = torch.isin(key_tags, distinct)
    pairs = torch.searchsorted(distinct, key_tags[hidden]) * count + classes[hidden]
    return totals - totals_by_tag(pairs, inverse[:, None] * count + labels, weights[hidden])
