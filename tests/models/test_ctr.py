"""bc.CTR against a planted factorisation machine, whose click probabilities are known."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import expit
from torch import nn

import bayesclick as bc
from bayesclick.data.readers import flat
from bayesclick.nn import CL4CTRLoss, FieldEmbeddings

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def planted(count, seed):
    world, rng = np.random.default_rng(0), np.random.default_rng(seed)
    users, items = world.normal(0, 0.9, (2, 20, 2))
    appeal = world.normal(0, 0.6, 20)
    user, item = rng.integers(0, 20, (2, count))
    price = rng.normal(size=count)
    chance = expit(-1.2 + appeal[item] - 0.5 * price + (users[user] * items[item]).sum(1))
    columns = {"user": user, "item": [f"i{x}" for x in item], "price": 10 + 3 * price}
    return pd.DataFrame(columns | {"click": (rng.random(count) < chance).astype(int)}), chance


TRAIN, VALID, (TEST, TRUTH) = planted(8000, 1)[0], planted(2000, 2)[0], planted(4000, 3)
QUICK = {"batch_size": 256, "learning_rate": 0.02}


def small(backbone="fm", **options):
    return bc.CTR(backbone, options={"dim": 8}, **QUICK | options)


def fit(model, rows=TRAIN, **options):
    return model.fit(rows, progress=False, **options)


def regret(post):
    """The expected log loss beyond the true chances'."""
    p, q = TRUTH, post.predict(TEST)
    return np.mean(p * np.log(p / q) + (1 - p) * np.log((1 - p) / (1 - q)))


def network(post):
    return post.state.guide.components["logit.backbone"].network


@pytest.fixture(scope="module")
def post():
    return fit(small(), valid=VALID)


class Plain(nn.Module):
    """Torch's own layers and initialisers, with a table for each field."""

    def __init__(self, sizes, numeric, generator=None):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(size, 8) for size in sizes)
        self.layers = nn.Sequential(nn.Dropout(0.1), nn.Linear(8 * len(sizes) + numeric, 1))

    def forward(self, codes, numbers):
        embedded = [table(codes[:, i]) for i, table in enumerate(self.tables)]
        return self.layers(torch.cat([*embedded, numbers], 1))[:, 0]


class Offsets(nn.Module):
    """One table for all fields, with sparse gradients."""

    def __init__(self, sizes, numeric, generator):
        super().__init__()
        self.table = nn.Embedding(sum(sizes), 1, sparse=True)
        self.register_buffer("offsets", torch.tensor([0, *sizes[:-1]]).cumsum(0))

    def forward(self, codes, numbers):
        return self.table(codes + self.offsets).sum((1, 2))


class Growing(nn.Module):
    def __init__(self):
        super().__init__()
        self.embeddings = FieldEmbeddings((0, 0), 1, 4, torch.Generator())
        self.head = nn.Linear(12, 1)

    def forward(self, codes, numbers):
        return self.head(self.embeddings(codes, numbers).flatten(1))[:, 0]


@pytest.mark.parametrize(
    "backbone", ["fm", "FwFM", "FmFM", "deepfm", "DCN-V2", "IPNN", "xDeepFM", "FiBiNet", "AutoInt"]
)
def test_each_backbone_finds_the_interactions(backbone):
    assert regret(fit(small(backbone), valid=VALID)) < 0.03


def test_a_deep_backbone_that_is_stuck_beside_the_main_effects_is_trained_alone():
    assert regret(fit(small("ipnn", penalty=80), valid=VALID)) < 0.02


def test_lr_matches_logistic_regression_and_misses_the_interactions():
    design = torch.tensor(pd.get_dummies(TRAIN.astype({"user": str})).to_numpy(float))
    click, design = design[:, 1], torch.cat([(design[:, :1] - 10) / 3, design[:, 2:]], 1)
    weights = torch.zeros(design.shape[1], dtype=torch.float64)
    for _ in range(8):
        p = (design @ weights).sigmoid()
        hessian = design.T * (p * (1 - p)) @ design + 1e-3 * torch.eye(len(weights))
        weights += torch.linalg.solve(hessian, design.T @ (click - p))
    post = fit(bc.CTR("lr"), valid=TRAIN)
    assert np.abs(post.predict(TRAIN) - (design @ weights).sigmoid().numpy()).mean() < 0.01
    assert regret(post) > 0.05


def test_early_stopping_keeps_the_best_state():
    model = bc.CTR("fm", options={"dim": 32}, learning_rate=0.05, penalty=0, batch_size=50)
    post = fit(model, TRAIN[:2000], valid=VALID)
    losses = network(post).losses
    assert 0 < losses.argmin() < len(losses) - 1 and losses[-1] > losses.min() + 0.02
    assert -post.score(VALID)["log_likelihood"] == pytest.approx(losses.min(), abs=0.01)


def test_all_chunks_of_valid_count():
    whole, parts = (fit(small(epochs=1), valid=x) for x in (VALID, [VALID[:50], VALID[50:]]))
    np.testing.assert_allclose(network(parts).losses, network(whole).losses, rtol=1e-6)


def test_downsampled_negatives_are_corrected():
    rows = planted(20_000, 4)[0]
    kept = rows[(rows.click == 1) | (np.random.default_rng(0).random(len(rows)) < 0.25)]
    corrected, naive = fit(small(negative_rate=0.25), kept), fit(small(), kept)
    assert corrected.predict(TEST).mean() == pytest.approx(TRUTH.mean(), abs=0.015)
    assert regret(corrected) < 0.02 and naive.predict(TEST).mean() > TRUTH.mean() + 0.15


def test_an_unseen_value_gets_about_the_mean_logit_of_the_known_ones(post):
    rows = pd.DataFrame({"user": [*range(20), 99, 98], "item": "i3", "price": 9.0})
    probabilities = post.predict(rows)
    logits = np.log(probabilities / (1 - probabilities))
    np.testing.assert_allclose(logits[20:], logits[:20].mean(), atol=0.15)
    assert logits[20] == pytest.approx(logits[21])


def test_the_rows_that_stop_the_training_are_learned_too():
    rows = TRAIN.assign(visit=np.arange(len(TRAIN)))
    post = fit(small(epochs=2, fields=["user", "item", "visit"]), rows)
    assert network(post).sizes == (20, 20, len(TRAIN))


def test_a_missing_number_is_a_value_of_its_own():
    missing = np.arange(len(TRAIN)) % 5 == 0
    rows = TRAIN.assign(price=TRAIN.price.mask(missing), click=TRAIN.click | missing)
    post = fit(bc.CTR("lr", fields=["user", "item", "price"]), rows)
    assert post.predict(TEST.assign(price=np.nan)).mean() > 0.9
    assert post.predict(TEST.assign(price=10.0)).mean() < 0.4


def test_no_rows_prediction_depends_on_another(post):
    rows = pd.concat([TEST[:30], TEST[:3].assign(item="new", price=[np.nan, 1e3, 0.0])])
    alone = [post.predict(rows[i : i + 1])[0] for i in range(len(rows))]
    np.testing.assert_allclose(post.predict(rows), alone, atol=1e-6)
    np.testing.assert_allclose(
        post.predict(rows[::-1].drop(columns="click"))[::-1], alone, atol=1e-6
    )


def test_cl4ctr_changes_training_and_costs_nothing_at_prediction(post, monkeypatch):
    contrasted = fit(small(contrastive=bc.CL4CTR()), valid=VALID)
    assert regret(contrasted) < 0.02 and regret(contrasted) != regret(post)
    monkeypatch.delattr(CL4CTRLoss, "forward")
    shapes, calls = [], []
    for each in (post, contrasted):
        shapes.append({name: x.shape for name, x in network(each).arrays().items() if "/" in name})
        with torch.profiler.profile() as profile:
            each.predict(TEST[:10])
        calls.append([event.name for event in profile.events()])
    assert shapes[0] == shapes[1] and calls[0] == calls[1]


def test_an_update_learns_and_leaves_the_old_posterior_alone():
    old = fit(small(), TRAIN[:2000])
    before = old.predict(TEST)
    new = old.update(TRAIN[2000:], progress=False)
    np.testing.assert_array_equal(old.predict(TEST), before)
    assert regret(new) < regret(old) / 2


def test_without_interactions_neither_a_fit_nor_small_updates_learn_noise():
    rng = np.random.default_rng(0)
    codes, effects = rng.integers(0, 200, (22_000, 3)), rng.normal(0, 0.4, (200, 3))
    truth = expit(-2 + np.take_along_axis(effects, codes, 0).sum(1))
    rows = pd.DataFrame(codes, columns=list("abc")).assign(click=rng.random(22_000) < truth)
    first = grown = fit(bc.CTR(), rows[:10_000])
    linear = fit(bc.CTR("lr"), rows[:10_000])
    for start in range(10_000, 20_000, 2000):
        grown = grown.update(rows[start : start + 2000], progress=False)
    before, after, best = (
        np.square(post.predict(rows[20_000:]) - truth[20_000:]).mean()
        for post in (first, grown, linear)
    )
    assert before < 1.1 * best and after < 0.95 * before


@pytest.mark.parametrize("count", [1, 7, 60, 400])
def test_a_tiny_update_does_no_harm(post, count):
    new = post.update(planted(count, count + 10)[0], progress=False)
    assert regret(new) < regret(post) + 0.001


def test_an_update_about_one_new_user_learns_that_user_and_forgets_no_other(post):
    rows = planted(8000, 5)[0].assign(user=77)
    new = post.update(rows.assign(click=(np.arange(8000) % 10 > 0).astype(int)), progress=False)
    assert post.predict(rows).mean() < 0.4 and new.predict(rows).mean() > 0.8
    assert regret(new) < regret(post) + 0.01


def test_many_small_updates_improve_the_interactions(post, monkeypatch):
    def after_updates():
        grown = post
        for seed in range(50, 65):
            grown = grown.update(planted(300, seed)[0], progress=False)
        return regret(grown)

    held = after_updates()
    monkeypatch.setattr("bayesclick.inference.components.adam._STIFFNESS", 1.0)
    assert held < 0.95 * min(regret(post), after_updates())


def test_a_discount_lets_an_update_follow_a_change(post):
    flipped = VALID.assign(click=1 - VALID.click)
    kept, dropped = (post.update(flipped, discount=x, progress=False) for x in (1, 0.01))
    assert dropped.score(flipped)["auc"] > max(kept.score(flipped)["auc"], 0.75)


def test_a_loaded_posterior_predicts_and_updates_as_the_saved_one(tmp_path):
    model = bc.CTR("deepfm", contrastive=bc.CL4CTR(), options={"hidden": (8,)}, epochs=1)
    saved = fit(model, TRAIN[:1000])
    saved.save(tmp_path / "ctr")
    loaded, later = bc.load(tmp_path / "ctr"), VALID[:300].assign(user=VALID.user + 5)
    np.testing.assert_array_equal(loaded.predict(TEST), saved.predict(TEST))
    np.testing.assert_array_equal(*(x.update(later).predict(TEST) for x in (loaded, saved)))


@pytest.mark.parametrize("own", [Plain, Offsets, Plain((99, 99), 1), Growing()])
def test_an_own_module_is_seeded_saved_and_updated(own, tmp_path):
    model, results = bc.CTR(own, epochs=3, **QUICK), []
    with torch.random.fork_rng():
        for global_seed in (1, 2):
            state = torch.manual_seed(global_seed).get_state()
            post = fit(model)
            post.save(tmp_path / "own")
            loaded = bc.load(tmp_path / "own", model=model)
            results += [post.predict(TEST), loaded.predict(TEST)]
            assert torch.equal(torch.get_rng_state(), state)
    assert all(np.array_equal(results[0], other) for other in results)
    weights = [next(network(x).module.parameters()) for x in (post, fit(model, seed=1))]
    assert regret(post) < 0.16 and not torch.equal(*weights)
    with pytest.raises(bc.DataError, match="model=the_model"):
        bc.load(tmp_path / "own")

    later = TRAIN.assign(user=77, click=TRAIN.click | (np.arange(len(TRAIN)) % 2))
    updated = loaded.update(later, progress=False)
    assert updated.predict(later).mean() > loaded.predict(later).mean() + 0.15
    assert np.corrcoef(updated.predict(TEST), results[0])[0, 1] > 0.9


def test_cl4ctr_attaches_to_an_own_module_which_is_not_changed():
    own = Growing()
    before = own.head.weight.clone()
    assert regret(fit(bc.CTR(own, contrastive=bc.CL4CTR(), epochs=3, **QUICK))) < 0.16
    assert torch.equal(own.head.weight, before) and own.embeddings.sizes == (0, 0)


def test_faults_in_an_own_module_are_named(tmp_path):
    class Wide(Plain):
        def forward(self, codes, numbers):
            return super().forward(codes, numbers)[:, None]

    for own, message in (
        (Plain((5, 99), 1), "'user': 21"),
        (Wide, "logits, not"),
        (lambda *shape: None, "must be a torch module"),
    ):
        with pytest.raises(bc.DataError, match=message):
            fit(bc.CTR(own))
    fit(bc.CTR(Plain, epochs=1)).save(tmp_path / "own")
    with pytest.raises(bc.DataError, match="not this backbone's"):
        bc.load(tmp_path / "own", model=bc.CTR(Offsets, epochs=1))


def test_gradients_gathered_over_batches_give_the_same_fit(monkeypatch):
    whole = fit(bc.CTR("fm", epochs=2, batch_size=500), valid=VALID)
    monkeypatch.setattr("bayesclick.inference.components.trainer._BATCH", 100)
    monkeypatch.setattr("bayesclick.inference.components.trainer._WEIGHTS_A_ROW", 1)
    gathered = fit(bc.CTR("fm", epochs=2), valid=VALID)
    np.testing.assert_allclose(gathered.predict(TEST), whole.predict(TEST), atol=1e-4)


def test_a_click_log_is_read_row_by_row_and_left_as_it_was():
    frame = bc.example_log().to_pandas()[:3000].sample(frac=1, random_state=0)
    frame = frame.assign(satisfied=frame.click).reset_index(drop=True)
    log, model = bc.ClickLog(frame), small(epochs=2)
    before = log.to_pandas()
    of_log, of_frame = fit(model, log), fit(model, before)
    assert log.to_pandas().equals(before)
    assert {"query", "doc", "rank"} <= {*of_log.model.fields}
    assert not {"page", "click", "satisfied"} & {*of_log.model.fields}
    np.testing.assert_array_equal(of_log.predict(log), of_frame.predict(frame))
    np.testing.assert_allclose(of_log.predict_interval(log)["mean"], of_log.predict(log), atol=0.04)


def test_it_goes_to_arviz(post):
    pointwise = post.to_arviz(TEST[:200], draws=40).log_likelihood
    (pointwise,) = (x.to_numpy() for x in pointwise.data_vars.values())
    expected = post.score(TEST[:200])["log_likelihood"]
    assert pointwise.mean() == pytest.approx(expected, abs=0.015)
    assert pointwise.std((0, 1)).min() > 0.001


@pytest.mark.parametrize("name", ["rank", "Query", "doc", "page", "bias", "count"])
def test_a_field_may_have_a_standard_columns_name(name):
    def predicted(name, fields):
        train, test = (x.rename(columns={"user": name}) for x in (TRAIN[:1000], TEST))
        return fit(small(epochs=1, fields=fields), train).predict(test)

    expected = predicted("user", ["user", "item", "price"])
    for fields in ((), [name.lower(), "item", "price"]):
        np.testing.assert_array_equal(predicted(name, fields), expected)


def test_files_give_what_the_frame_gives(tmp_path):
    rows, model = TRAIN[:1000].round(3), small(epochs=1)
    rows.to_parquet(tmp_path / "rows.parquet")
    rows.to_csv(tmp_path / "rows.csv.gz", index=False)
    text = rows.rename(columns={"click": "Click"}).to_csv(index=False, sep=";", decimal=",")
    (tmp_path / "sheet.csv").write_text(f"Ads, May\n\n{text}")
    rows.drop(columns="click").to_csv(tmp_path / "new.csv", index=False, sep=";", decimal=",")
    rows.rename(columns={"click": "hit"}).to_csv(tmp_path / "named.csv", index=False)
    expected = fit(model, rows).predict(rows)
    sources = [tmp_path / name for name in ("rows.parquet", "rows.csv.gz", "sheet.csv")]
    for source in (bc.scan_log(tmp_path / "named.csv", click="hit"), *sources):
        post = fit(model, source)
        np.testing.assert_allclose(post.predict(tmp_path / "new.csv"), expected, atol=1e-6)
    assert post.report == {"lines above the header, skipped": 1}


def test_a_folder_is_streamed_in_order_and_a_fault_names_its_row(post, tmp_path, monkeypatch):
    monkeypatch.setattr(flat, "CHUNK_ROWS", 100)
    for part in range(3):
        TEST[100 * part : 100 * part + 100].to_csv(tmp_path / f"{part}.csv", index=False)
    assert len(list(post.model.chunks(tmp_path))) == 3
    np.testing.assert_allclose(post.predict(tmp_path), post.predict(TEST[:300]), atol=1e-6)
    TEST[:3].assign(click=[0, "maybe", 1]).to_csv(tmp_path / "3.csv", index=False)
    with pytest.raises(bc.DataError, match=r"3\.csv, row 3: column 'click' holds 'maybe'"):
        post.score(tmp_path)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"backbone": "xgboost"}, "fwfm"),
        ({"options": {"dims": 8}}, "no option 'dims'. It has 'dim'"),
        ({"backbone": "lr", "options": {"dim": 8}}, "It has none"),
        ({"backbone": Plain, "options": {"dim": 8}}, "unexpected keyword argument 'dim'"),
        ({"options": {"dim": 0}}, "dim must be"),
        ({"backbone": "deepfm", "options": {"dropout": 1}}, "dropout must be"),
        ({"backbone": "lr", "contrastive": bc.CL4CTR()}, "LR has none"),
        ({"contrastive": True}, "bc.CL4CTR"),
        ({"negative_rate": 0}, "negative_rate must be"),
        ({"learning_rate": -1}, "learning_rate must be"),
        ({"epochs": 0}, "epochs must be"),
        ({"fields": ["user", "Click"]}, "what CTR predicts"),
        ({"fields": ["user"], "numeric": ["price"]}, "not a field"),
    ],
)
def test_bad_settings_are_refused_at_once(settings, message):
    with pytest.raises(bc.DataError, match=message):
        bc.CTR(**settings)


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (TRAIN.drop(columns="click"), {}, "called `click`"),
        (TRAIN[["click"]], {}, "no column to predict"),
        (TRAIN[:0], {}, "empty"),
        (TRAIN, {"valid": VALID.drop(columns="item")}, "no column 'item'"),
        (TRAIN, {"valid": VALID.drop(columns="click")}, "click"),
        (TRAIN, {"epochs": 3}, "no option 'epochs'"),
        (TRAIN, {"method": "nuts"}, "no prior to sample"),
    ],
)
def test_bad_input_is_named(rows, options, message):
    with pytest.raises(bc.DataError, match=message):
        fit(small(), rows, **options)


@pytest.mark.parametrize("rows", [TRAIN[:1], TRAIN[:50].assign(click=0), TRAIN[["price", "click"]]])
def test_the_smallest_tables_give_probabilities(rows):
    probabilities = fit(small(), rows).predict(TEST)
    assert ((probabilities > 0) & (probabilities < 1)).all()
