import pytest
from lightning_rules import FEATURES, check_rules, draw

SEEDS = range(40)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_bank_fits_the_weights_and_training_is_unchanged(seed, tmp_path):
    check_rules(draw(seed), tmp_path)


def test_the_seeds_meet_every_choice():
    for name, values in FEATURES.items():
        drawn = [draw(seed)[name] for seed in SEEDS]
        assert all(value in drawn for value in values), name
