"""Learn rho by gradient, from far too small and far too large, on a regression with outliers."""

import torch
from torch.nn import functional as F

from drcme_torch import DRCMELayer

torch.manual_seed(0)
keys, queries = torch.rand(2, 2000, 1)
noise = torch.randn(2000) * torch.where(torch.rand(2000) < 0.1, 4.0, 0.1)
targets, truth = (10 * keys[:, 0]).sin() + noise, (10 * queries[:, 0]).sin()

for start in (0.02, 2.0):
    head = DRCMELayer(1, rho_spacing=start, learn=["rho"])
    head.bank.add(keys, targets, ids=torch.arange(2000))
    before = F.l1_loss(head.eval()(queries), truth)

    head.train()  # Soft membership, so that the gradient sees rows come and go.
    optimiser = torch.optim.Adam(head.parameters(), lr=0.1)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, 150)
    for _ in range(150):
        ids = torch.randint(2000, (256,))
        loss = F.l1_loss(head(keys[ids], ids=ids), targets[ids])  # Each row leaves itself out.
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()

    after = F.l1_loss(head.eval()(queries), truth)
    print(f"rho_spacing {start:.2f} -> {head.rho:.2f}, error {before:.3f} -> {after:.3f}")
