import pytest
import torch
from lightning_parts import Model, assert_fresh, loaded, loader, saver, trainer

from drcme_torch.lightning import RefreshBank


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-mixed"])
def test_a_fit_on_a_gpu_leaves_a_fresh_bank_for_the_cpu(precision, tmp_path):
    model, checkpoints = Model(learn=["prototypes", "rho"]), saver(tmp_path)
    callback = RefreshBank(tune=True, calibrate=loader(2))
    run = trainer(callback, checkpoints, accelerator="cuda", devices=1, precision=precision)
    run.fit(model, loader(), loader(1))
    restored = loaded(checkpoints.best_model_path, Model(learn=["prototypes", "rho"]))
    for each in (model, restored):
        assert_fresh(each, tolerance=1e-4 if precision == "32-true" else 5e-2)
        assert each.head.novelty(torch.randn(5, 3)).shape == (5,)
