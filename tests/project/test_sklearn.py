import joblib
import numpy as np
import pandas as pd
import pytest
from mapie.classification import SplitConformalClassifier
from mapie.regression import SplitConformalRegressor
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsRegressor, NearestNeighbors
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from drcme_torch.sklearn import DRCMEClassifier, DRCMERegressor

RNG = np.random.default_rng(0)
X = RNG.normal(size=(3000, 3))
NUMBERS = X[:, 0] + 0.3 * RNG.normal(size=3000)
WORDS = np.array(["low", "middle", "007"])[np.digitize(NUMBERS, [-0.5, 0.5])]


@pytest.mark.parametrize("kind", [DRCMEClassifier, DRCMERegressor])
def test_scikit_learns_own_checks_pass(kind):
    results = check_estimator(kind(), on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 50


def test_a_frame_with_text_labels_goes_through_a_pipeline_a_search_and_joblib(tmp_path):
    frame = pd.DataFrame(X * [1e-3, 1, 1e3], columns=["a", "b", "c"])
    pipeline = make_pipeline(StandardScaler().set_output(transform="pandas"), DRCMEClassifier())
    search = GridSearchCV(pipeline, {"drcmeclassifier__k": [1, 25]}, cv=2, n_jobs=2)
    search.fit(frame[:1000], pd.Series(WORDS[:1000], dtype="category"))
    assert search.best_params_ == {"drcmeclassifier__k": 25} and search.best_score_ > 0.75
    joblib.dump(search.best_estimator_, tmp_path / "model")
    loaded = joblib.load(tmp_path / "model")
    assert set(loaded.predict(frame[1000:])) == set(WORDS)
    assert (loaded.predict_proba(frame) == search.predict_proba(frame)).all()
    sets = loaded[-1].predict_set(loaded[0].transform(frame[1000:]), 0.9)
    assert sets[loaded.classes_ == WORDS[1000:, None]].mean() == pytest.approx(0.9, abs=0.03)
    with pytest.raises(ValueError, match="feature names"):
        loaded[-1].novelty(frame[["b", "a", "c"]])


def test_mapie_wraps_both():
    regressor = SplitConformalRegressor(DRCMERegressor(), 0.9, prefit=False)
    regressor.fit(X[:1000], NUMBERS[:1000]).conformalize(X[1000:2000], NUMBERS[1000:2000])
    lower, upper = regressor.predict_interval(X[2000:])[1][..., 0].T
    inside = (lower <= NUMBERS[2000:]) & (upper >= NUMBERS[2000:])
    assert inside.mean() == pytest.approx(0.9, abs=0.04)

    labels = np.unique(WORDS, return_inverse=True)[1]
    classifier = SplitConformalClassifier(DRCMEClassifier(), 0.9, prefit=False)
    classifier.fit(X[:1000], labels[:1000]).conformalize(X[1000:2000], labels[1000:2000])
    sets = classifier.predict_set(X[2000:])[1][..., 0]
    assert sets[np.arange(1000), labels[2000:]].mean() == pytest.approx(0.9, abs=0.04)


@pytest.mark.parametrize("queries", [None, X[300:340]])
@pytest.mark.parametrize("distance", ["euclidean", "manhattan"])
def test_the_neighbours_are_scikit_learns(queries, distance):
    rows = np.r_[:300, :20]
    model = DRCMERegressor(distance=distance).fit(X[rows], NUMBERS[rows], sample_weight=rows % 3)
    expected = NearestNeighbors(metric=distance).fit(X[rows]).kneighbors(queries, 4)
    distances, found = model.kneighbors(queries, 4)
    assert distances == pytest.approx(expected[0]) and (rows[found] == rows[expected[1]]).all()
    assert model.audit().shape == (320,) and not model.audit()[rows % 3 == 0].any()


def test_given_settings_are_held_while_the_others_are_tuned():
    plain = DRCMERegressor(k=7, rho_spacing=0).fit(X[:500], NUMBERS[:500])
    expected = KNeighborsRegressor(7).fit(X[:500], NUMBERS[:500]).predict(X[500:])
    assert plain.predict(X[500:]) == pytest.approx(expected)
    assert DRCMERegressor(decay=3).fit(X[:500], NUMBERS[:500]).best_params_["decay"] == 3


def test_copies_do_not_judge_each_other_but_repeats_of_discrete_features_count():
    once = DRCMERegressor().fit(X[:500], NUMBERS[:500])
    thrice = DRCMERegressor().fit(np.tile(X[:500], (3, 1)), np.tile(NUMBERS[:500], 3))
    assert thrice.predict_interval(X[500:]) == pytest.approx(once.predict_interval(X[500:]))
    bits = X > 0
    assert DRCMEClassifier().fit(bits, bits.sum(1) % 2).score(bits, bits.sum(1) % 2) == 1


MEASURED = {
    "three decimals": X.round(3),
    "one decimal": np.c_[X, X[::-1]].round(1),
    "one feature": X[:, :1],
    "float32": (X + 1000).astype(np.float32),
    "some shared keys": np.r_[X[:5], X[:-5]],
    "beside categories": np.c_[X[:, 0] > 0, X[:, 1], X[:, 2].round()],
}
CODES = RNG.integers(5, size=(3000, 3))
COUNTED = {
    "ratings": CODES,
    "one-hot": np.eye(5)[CODES].reshape(3000, -1),
    "sparse bits": RNG.random((3000, 40)) < 0.03,
    "years": RNG.integers(18, 80, (3000, 1)),
    "skewed counts": RNG.poisson(np.exp(X[:, :2])),
    "uneven levels": np.array([0, 1, 2, 10, 100])[CODES],
}


@pytest.mark.parametrize("name", MEASURED)
@pytest.mark.parametrize("model", [DRCMERegressor, DRCMEClassifier])
def test_the_copies_in_a_bootstrap_sample_become_weights(name, model):
    keys, targets = MEASURED[name], NUMBERS if model is DRCMERegressor else WORDS
    rows = np.random.default_rng(1).integers(1000, size=1000)
    head = model(tune=False).fit(keys[rows], targets[rows]).head_
    assert len(head.bank) <= len(set(rows)) and head.bank.weights.sum() == 1000


@pytest.mark.parametrize("name", COUNTED)
@pytest.mark.parametrize("noisy", [False, True])
def test_rows_that_are_equal_by_chance_stay_apart(name, noisy):
    keys = COUNTED[name].astype(float)
    labels = (keys @ np.arange(1, keys.shape[1] + 1) + noisy * (NUMBERS > 1)) % 3
    # A column that repeats another makes the table look finer than it is.
    keys = np.c_[keys, np.log1p(keys)] if noisy else keys
    assert len(DRCMEClassifier(tune=False).fit(keys, labels).head_.bank) == 3000


def test_held_out_rows_recalibrate_and_unknown_labels_are_named():
    model = DRCMEClassifier().fit(X[:500], WORDS[:500])
    assert model.calibrate(X[500:505], WORDS[500:505]).predict_set(X[:9], 0.9).all()
    with pytest.raises(ValueError, match="never saw.*'new'"):
        model.calibrate(X[:1], ["new"])
