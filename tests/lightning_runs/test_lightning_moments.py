"""When the bank is refilled, and what a checkpoint holds."""

import copy
import signal

import pytest
import torch
from lightning.pytorch.callbacks import (
    EMAWeightAveraging,
    OnExceptionCheckpoint,
    StochasticWeightAveraging,
)
from lightning.pytorch.tuner import Tuner
from lightning_parts import Checked, Model, assert_fresh, dataset, loaded, loader, saver, trainer
from torch.nn import functional as F
from torch.utils.data import default_collate

from drcme_torch import DRCMELayer
from drcme_torch._lightning import keeper
from drcme_torch.lightning import RefreshBank


class Counted:
    """An `unpack` that notes the step of each whole pass over the training rows."""

    def __init__(self, model):
        self.model, self.steps = model, []

    def __call__(self, batch):
        if batch[2][-1] == 43:
            self.steps.append(self.model.global_step)
        return batch


def assert_same_head(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("kind", ["ema", "swa"])
@pytest.mark.parametrize("norm", [False, True])
def test_weight_averaging_in_either_order(tmp_path, kind, last, norm):
    averaging = (
        EMAWeightAveraging(decay=0.8) if kind == "ema" else StochasticWeightAveraging(0.1, 1)
    )
    callbacks = [averaging, RefreshBank()][:: 1 if last else -1]
    run = trainer(*callbacks, saver(tmp_path, every_n_train_steps=4), max_epochs=3)
    run.fit(model := Checked(norm), loader(), loader(1))
    assert_fresh(model)
    assert_fresh(loaded(run.checkpoint_callback.best_model_path, Model(norm)))
    for path in ("best", "best", None):  # Lightning gives `model` other weights each time.
        run.validate(model, loader(1), path, verbose=False)
        run.save_checkpoint(tmp_path / "after.ckpt")
        assert_fresh(model)
        assert_fresh(loaded(tmp_path / "after.ckpt", Model(norm)))


def test_weights_that_the_module_swaps_itself():
    class Swapping(Checked):
        def swap(self):
            self.encoder[0].weight.data.neg_()

        on_validation_epoch_start = on_validation_end = on_train_end = swap

    run, model = trainer(RefreshBank()), Swapping()
    run.fit(model, loader(), loader(1))
    assert_fresh(model)
    run.validate(model, loader(1), verbose=False)
    assert_fresh(model)


def test_the_modules_own_hooks_find_the_bank_ready():
    class Reading(Checked):
        def on_validation_start(self):
            assert_fresh(self)
            self.checks += 100

        on_train_end = on_validation_start

    trainer(RefreshBank()).fit(model := Reading(), loader(), loader(1))
    assert model.checks // 100 == 4


@pytest.mark.parametrize("averaging", [[], [EMAWeightAveraging(decay=0.8)]], ids=len)
def test_one_pass_serves_validation_checkpoints_and_the_end(tmp_path, averaging):
    passes = Counted(model := Model())
    run = trainer(RefreshBank(unpack=passes), *averaging, saver(tmp_path, save_last=True))
    run.fit(model, loader(), loader(1))
    run.test(model, loader(1), verbose=False)
    assert passes.steps == [0, 6, 12]


def test_refills_can_be_spaced_out_but_not_for_a_checkpoint_or_the_end(tmp_path):
    passes = Counted(model := Model())
    callbacks = RefreshBank(unpack=passes, every_n_steps=4), saver(tmp_path, every_n_train_steps=10)
    trainer(*callbacks, val_check_interval=1).fit(model, loader(), loader(1))
    assert passes.steps == [0, 4, 8, 10, 12]
    assert_fresh(model)
    assert_fresh(loaded(tmp_path / "step=10.ckpt", Model()))
    with pytest.raises(ValueError, match="every_n_steps"):
        RefreshBank(every_n_steps=0)


@pytest.mark.parametrize("shown", [False, True])
def test_a_long_refill_shows_progress_if_the_trainer_does(monkeypatch, capsys, shown):
    monkeypatch.setattr(keeper, "QUIET_SECONDS", 0)
    trainer(RefreshBank(), enable_progress_bar=shown).fit(Model(), loader())
    assert ("Filling the bank" in "".join(capsys.readouterr())) == shown


@pytest.mark.parametrize("call", ["validate", "test", "predict"])
def test_without_fit_the_bank_is_filled_first_from_the_loader(call):
    model, run = Checked(), trainer(RefreshBank(loader=loader()))
    for _ in ("empty", "stale"):
        model.encoder[0].bias.data += 1
        getattr(run, call)(model, loader(1))
        assert_fresh(model)
    with pytest.raises(ValueError, match="loader="):
        getattr(trainer(RefreshBank()), call)(Model(), loader(1))


def test_another_modules_bank_is_left_alone():
    run, other = trainer(RefreshBank()), Model()
    run.fit(Model(), loader())
    other.head.bank.fill(other.encoder, loader(2))
    run.test(other, loader(1), verbose=False)
    assert_fresh(other, seed=2)


def test_trainers_may_share_the_callback(tmp_path):
    refresh = RefreshBank()
    first, second = trainer(refresh), trainer(refresh)
    first.fit(Model(), loader())
    second.fit(Model(), loader(2))
    for seed, run in ((0, first), (2, second)):
        run.save_checkpoint(tmp_path / "model.ckpt")
        assert_fresh(loaded(tmp_path / "model.ckpt", Model()), seed=seed)


@pytest.mark.parametrize("fault", ["data", "step", "sigterm"])
def test_an_emergency_checkpoint_is_written_and_never_stale(tmp_path, fault):
    def collate(batch):
        if fault == "data" and model.global_step >= 8:
            raise OSError("the fault")
        return default_collate(batch)

    class Failing(Model):
        def on_train_batch_end(self, *_):
            if self.global_step == 8 and fault == "step":
                raise OSError("the fault")
            if self.global_step == 8 and fault == "sigterm":
                signal.raise_signal(signal.SIGTERM)

    model, path = Failing(), tmp_path / "on_exception.ckpt"
    run = trainer(RefreshBank(), OnExceptionCheckpoint(tmp_path), enable_checkpointing=True)
    with pytest.raises(SystemExit if fault == "sigterm" else OSError) as caught:
        run.fit(model, loader(collate_fn=collate), loader(1))
    assert caught.value.__context__ is None
    saved = loaded(path, Model())
    torch.testing.assert_close(saved.encoder.state_dict(), model.encoder.state_dict())
    if fault == "step":
        assert_fresh(saved)
    else:
        assert len(saved.head.bank) == 0
    trainer(RefreshBank()).fit(resumed := Checked(), loader(), loader(1), ckpt_path=path)
    assert len(resumed.trained_on) == 4
    assert_fresh(resumed)


def test_a_resumed_run_ends_like_an_uninterrupted_one(tmp_path):
    class Steady(Model):
        def on_train_batch_start(self, *_):
            torch.manual_seed(self.global_step)

    whole, resumed, data = Steady(learn=["rho"]), Steady(learn=["rho"]), (loader(), loader(1))
    trainer(RefreshBank(tune=True), saver(tmp_path, save_top_k=-1), max_epochs=3).fit(whole, *data)
    trainer(RefreshBank(tune=True), max_epochs=3).fit(
        resumed, *data, ckpt_path=tmp_path / "step=6.ckpt"
    )
    assert_same_head(resumed, whole)


@pytest.mark.parametrize("averaging", [False, True])
def test_the_model_and_its_checkpoints_are_tuned(tmp_path, averaging):
    def fit(tune):
        callbacks = [EMAWeightAveraging(decay=0.8)] * averaging
        saving = saver(tmp_path / str(tune), save_top_k=-1)
        run = trainer(RefreshBank(tune=tune), *callbacks, saving)
        run.fit(model := Model(learn=["rho"]), loader(), loader(1))
        run.save_checkpoint(tmp_path / str(tune) / "after.ckpt")
        paths = sorted((tmp_path / str(tune)).iterdir())
        return [model, *(loaded(path, Model(learn=["rho"])) for path in paths)]

    for tuned, plain in zip(fit(True), fit(False), strict=True):
        assert repr(tuned.head) != repr(plain.head)
        plain.head.tune(progress=False)
        assert_same_head(tuned.head, plain.head)


@pytest.mark.parametrize("from_file", [False, True])
@pytest.mark.parametrize("tested", [False, True])
def test_more_training_after_a_fit_starts_from_the_untuned_settings(tmp_path, from_file, tested):
    def twice(tune):
        saving = saver(tmp_path / str(tune), save_top_k=-1)
        run, model = trainer(RefreshBank(tune=tune), saving), Model(learn=["rho"])
        run.fit(model, loader())
        if tested:
            run.test(model, loader(1), tmp_path / str(tune) / "step=6.ckpt", verbose=False)
        run.save_checkpoint(path := tmp_path / f"{tune}.ckpt")
        model, path = (Model(learn=["rho"]), path) if from_file else (model, None)
        trainer(RefreshBank(tune=tune), max_epochs=3).fit(model, loader(), ckpt_path=path)
        return model

    tuned, plain = twice(True), twice(False)
    plain.head.tune(progress=False)
    assert_same_head(tuned.head, plain.head)
    torch.testing.assert_close(tuned.encoder.state_dict(), plain.encoder.state_dict())


@pytest.mark.parametrize("averaging", [False, True])
def test_the_model_and_its_checkpoints_are_calibrated_after_tuning(tmp_path, averaging):
    class Scaled(Model):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return [5 * batch[0], *batch[1:]]

    refresh = RefreshBank(tune=True, calibrate=loader(2, drop_last=True))
    callbacks = [refresh, saver(tmp_path, save_top_k=-1), *[EMAWeightAveraging()] * averaging]
    run, model = trainer(*callbacks), Scaled(learn=["rho"], capacity=30)
    run.fit(model, loader(), loader(1))
    run.test(model, loader(1), verbose=False)
    run.save_checkpoint(tmp_path / "after.ckpt")
    inputs, targets, _ = dataset(2).tensors
    for done in (
        model.eval(),
        *(loaded(path, Model(learn=["rho"])) for path in tmp_path.iterdir()),
    ):
        queries = done.encoder(5 * inputs).detach()
        answers = done.head(queries), done.head.predict_set(queries)
        done.head.calibrate(queries, targets)
        torch.testing.assert_close(answers, (done.head(queries), done.head.predict_set(queries)))


def test_rows_for_calibration_are_tried_before_the_first_step():
    with pytest.raises(ValueError, match="calibrate must be a loader"):
        RefreshBank(calibrate=True)
    with pytest.raises(ValueError, match="unpack="):
        trainer(RefreshBank(calibrate=[{"x": torch.ones(2, 4)}])).fit(model := Model(), loader())
    assert model.trained_on == []


def test_a_test_keeps_the_settings_and_calibration_of_a_fresh_bank():
    trainer(RefreshBank()).fit(model := Model(), loader())
    model.head.calibrate()
    before = copy.deepcopy(model.head)
    trainer(RefreshBank(loader=loader(), tune=True)).test(model, loader(1), verbose=False)
    assert_same_head(model.head, before)


def test_a_resumed_run_validates_without_the_checkpoints_calibration(tmp_path):
    def fit(path):
        model = Model(norm=False, learn=["rho"])
        model.encoder.requires_grad_(False)[2].p = 0  # The same rows would keep a calibration.
        model.head.log_rho_spacing.register_hook(torch.zeros_like)
        run = trainer(RefreshBank(calibrate=loader(2)), saver(tmp_path, save_top_k=-1))
        run.fit(model, loader(), loader(1), ckpt_path=path)
        return run.callback_metrics["loss"]

    assert fit(None) == fit(tmp_path / "step=6.ckpt")


def test_two_heads_each_keep_their_bank(tmp_path):
    class Two(Model):
        def __init__(self):
            super().__init__()
            self.other = DRCMELayer(3, num_classes=2)

    callbacks = RefreshBank(), RefreshBank(head="other", loader=loader(2))
    trainer(*callbacks, saver(tmp_path)).fit(Two(), loader())
    saved = loaded(tmp_path / "step=12.ckpt", Two())
    assert_fresh(saved)
    saved.head = saved.other
    assert_fresh(saved, seed=2)


def test_what_the_module_leaves_out_of_a_checkpoint_stays_out(tmp_path):
    class Light(Model):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["state_dict"] = self.encoder.state_dict(prefix="encoder.")

    trainer(RefreshBank(), saver(tmp_path)).fit(Light(), loader())
    assert not any("head" in name for name in torch.load(tmp_path / "step=12.ckpt")["state_dict"])


def test_a_search_for_the_learning_rate_comes_first(tmp_path):
    run, model = trainer(RefreshBank(), default_root_dir=tmp_path), Checked()
    Tuner(run).lr_find(model, loader(), num_training=3, update_attr=False)
    run.fit(model, loader(), loader(1))
    assert_fresh(model)


def test_prototypes_train_and_the_bank_answers(tmp_path):
    class Linear(Checked):
        def training_step(self, batch):
            return F.cross_entropy(self.head(self.encoder(batch[0])), batch[1])

    model, plain = Linear(learn=["prototypes"]), Linear(learn=["prototypes"])
    for trained, callbacks, validation in (
        (model, [RefreshBank(), saver(tmp_path)], loader(1)),
        (plain, [], None),
    ):
        trained.encoder[2].p = 0
        trainer(*callbacks, EMAWeightAveraging(decay=0.5)).fit(trained, loader(), validation)
    torch.testing.assert_close(list(model.parameters()), list(plain.parameters()), atol=0, rtol=0)
    assert_fresh(model)
    assert_same_head(loaded(tmp_path / "step=12.ckpt", Model(learn=["prototypes"])), model)
