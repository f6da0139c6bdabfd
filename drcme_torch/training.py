"""What the layer does differently in `train()`: its soft membership and its loss."""

from dataclasses import replace

from torch import Tensor, nn

from . import answers
from .neighbourhood import Neighbourhood
from .options import Options
from .request import Support, prepare
from .solvers.losses import prediction_losses


def default_width(neighbourhood: Neighbourhood) -> Tensor:
    """The width of soft membership when none is given: the gap that two rows span at rank k."""
    return 2 * neighbourhood.spacing / neighbourhood.k


class BatchLoss(nn.Module):
    """Judge each row of a batch by the others.

    The layer has checked the inputs, gathered them over the ranks and seen that they are finite.
    """

    def forward(
        self, embeddings: Tensor, targets: Tensor, tags: Tensor, options: Options
    ) -> Tensor:
        """Embeddings are (B, D), float32 or float64. Rows with equal tags do not see each other."""
        others = tags[:, None] != tags
        partners = others if options.num_classes is None else others & (targets[:, None] == targets)
        scored = partners.any(1)
        if not scored.any():
            return 0 * embeddings.sum()
        k = options.k
        if k is not None:
            k = others[scored].sum(1).double().clamp_max(k)
        options = replace(options, k=k, on_empty="nearest")
        support = Support(embeddings, targets, key_tags=tags, query_tags=tags[scored], checked=True)
        request = replace(
            prepare(embeddings[scored], support, options), default_width=default_width
        )
        return prediction_losses(answers.estimate(request), targets[scored], options).mean()
