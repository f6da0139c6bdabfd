"""The parts of `drcme_torch.lightning.RefreshBank`."""
