"""Learn rho by gradient, from far too small and far too large, on a regression with outliers."""

import torch
from torch.nn import functional as F

from drcme_torch import DRCMELayer

torch.manual_seed(0)
keys, queries = torch.rand(2, 2000, 3)
noise = torch.randn(2000) * torch.where(torch.rand(2000) < 0.1, 4.0, 0.2)
targets, truth = (4 * keys[:, 0]).sin() + noise, (4 * queries[:, 0]).sin()

for start in (0.002, 2.0):
    head = DRCMELayer(3, decay=2, rho_spacing=start, learn=["rho"])
    head.bank.add(keys, targets, ids=torch.arange(2000))
    before = F.l1_loss(head.eval()(queries), truth)

    head.train()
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
    print(f"rho_spacing {start:.3f} -> {head.rho:.3f}, error {before:.3f} -> {after:.3f}")
