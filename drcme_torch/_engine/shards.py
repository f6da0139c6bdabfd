"""Answer from a bank that is sharded over the processes.

They widen one search together, and pool only the rows that it finds. Those rows then serve as an
ordinary support.
"""

from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._bank import processes
from .._inputs.layout import check_enough_rows, laid_out
from .._inputs.options import Options
from .._inputs.request import Request, Support
from .._search import FAR, Neighbours, nearest, nearest_rival
from .readouts import Readout
from .widening import widen

_POOLED = ("targets", "weights", "key_tags", "ids")


def pooled(
    queries: Tensor, shard: Support, options: Options, read: Readout
) -> tuple[Support, Request]:
    """The rows that any process's queries need, and the request of this one's against them."""
    if shard.keys is None or shard.mask is not None or options.balanced:
        raise ValueError("a sharded bank takes no mask, no precomputed distances and no balanced")
    with torch.no_grad():
        points = processes.gather(queries.reshape(-1, queries.shape[-1]).double())
        tags = shard.query_tags
        tags = None if tags is None else torch.cat(processes.gather(tags.flatten()))
        sizes = torch.cat(
            processes.gather(torch.tensor([len(shard.targets)], device=queries.device))
        )
        if not sizes.all():
            raise ValueError(f"every shard of the bank needs a row, got {sizes.tolist()}: add rows")
        local = laid_out(torch.cat(points), replace(shard, query_tags=tags), options)
        usable = torch.as_tensor(local.usable, device=queries.device).expand(len(local), 1).clone()
        dist.all_reduce(usable)
        local = replace(local, usable=usable, weights=None)
        check_enough_rows(local)
        rows = _needed_rows(local, int(sizes.sum()), read)

        def pool(column: Tensor | None, picks: Tensor) -> Any:
            return None if column is None else torch.cat(processes.gather(column[picks]))

        columns = {name: pool(getattr(shard, name), rows) for name in _POOLED}
        keys = pool(shard.keys, rows if shard.key_slots is None else shard.key_slots[rows])
        places = torch.cat(processes.gather(rows + sizes[: dist.get_rank()].sum()))
    support = Support(keys, **columns, query_tags=shard.query_tags, places=places, checked=True)
    own = usable.split([len(part) for part in points])[dist.get_rank()]
    return support, replace(laid_out(queries, support, options), usable=own)


def _needed_rows(request: Request, total: int, read: Readout) -> Tensor:
    """The rows of this shard that any query's widening search would meet."""
    needed = [request.position.new_zeros(1)]

    def search_all(chunk: Request, wanted: int) -> Neighbours:
        found = nearest(chunk, wanted + 1)
        parts = processes.gather(found.distances.T)
        merged = torch.cat([part.T for part in parts], 1).sort(1).values[:, : wanted + 1]
        needed.append(found.indices[found.distances <= merged[:, -1:]])
        distances = merged[:, :wanted]
        beyond = distances[:, -1:] if wanted < total else torch.full_like(merged[:, :1], FAR)
        return Neighbours(distances, found.indices[:, :1], beyond)

    if len(request):
        widen(request, lambda local: [local.gamma], read.rows_wanted(request), search_all, total)
    if len(request) and read.needs_rival:
        # Whatever the answer, its nearest rival here is the closest row or that row's own rival.
        closest = nearest(replace(request, key_tags=None, query_tags=None), 1).indices
        rivals = nearest_rival(request, request.targets.take(closest)[:, 0].long())
        needed += [closest[:, 0], rivals.indices[:, 0]]
    return torch.cat(needed).unique()
