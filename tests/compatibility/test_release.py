"""Holds the code to what each release offered, and to what it stored."""

import dataclasses
import json
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import stiefel
from tests.compatibility import snapshot
from tests.compatibility.snapshot import OPTIMIZERS, exercise, network, signatures, train

FIXTURES = Path(__file__).parents[1] / "fixtures"
FIRST, SECOND = FIXTURES / "release-0.1", FIXTURES / "release-0.2"
each_release = pytest.mark.parametrize("release", [FIRST, SECOND], ids=["0.1", "0.2"])
each_optimizer = pytest.mark.parametrize(
    ("release", "name"),
    [
        pytest.param(release, name, id=f"{release.name}-{name}")
        for release in (FIRST, SECOND)
        for name in OPTIMIZERS
        if (release, name) != (FIRST, "StiefelAdamW")  # which it didn't have
    ],
)


@each_release
def test_every_call_still_binds(release):
    now = signatures()
    for name, old in json.loads((release / "signatures.json").read_text()).items():
        assert name in now
        if old is None:
            continue
        positional = [p for p in old if "POSITIONAL" in p[1]]
        assert now[name][: len(positional)] == positional, name
        assert [p for p in old if p not in now[name]] == [], name
        added = [p for p in now[name] if p not in old]
        assert all(default is not None or "VAR" in kind for _, kind, default in added), name


@each_release
def test_pickled_manifolds_give_the_same_results(release):
    samples = torch.load(release / "manifolds.pt", weights_only=False)
    assert len(samples) == 9
    for manifold, text, z, expected in samples.values():
        assert repr(manifold) == text
        torch.testing.assert_close(exercise(manifold, z), expected, rtol=0, atol=1e-12)


def assert_goes_on(release, optimizer, later):
    """Two steps. From 0.1, Muon's sign on Stiefel may differ, and the transport in second order."""
    group = optimizer.param_groups[0]
    before = [p.detach().to_dense().clone() for p in group["params"]]
    for step, expected in enumerate(later):
        rows = zip(train(optimizer, 1), expected, before, group["constraints"], strict=True)
        for found, wanted, start, constraint in rows:
            allowed, moved = 1e-12, (wanted - start).norm().item()
            if wanted.dtype == torch.bfloat16:
                allowed = 1e-2
            elif release == FIRST and isinstance(constraint.manifold, stiefel.Stiefel):
                if isinstance(optimizer, stiefel.StiefelMuon):
                    allowed = moved / 10
                elif step and not group.get("nesterov"):
                    allowed = moved**2 / 4
            elif isinstance(optimizer, stiefel.StiefelMuon):
                allowed = 1e-5  # the kernel recorded these, and an accelerator shifts KᴴK less
            torch.testing.assert_close(found, wanted, rtol=0, atol=allowed)


@each_optimizer
def test_a_pickled_optimizer_goes_on(path, release, name):
    optimizer = torch.load(release / f"{name}-pickled.pt", weights_only=False)
    assert type(optimizer) is getattr(stiefel, name)
    assert_goes_on(release, optimizer, torch.load(release / f"{name}-state.pt")["later"])


@each_optimizer
def test_a_saved_state_goes_on(path, release, name):
    saved = torch.load(release / f"{name}-state.pt", weights_only=True)
    model = network()
    optimizer = getattr(stiefel, name)(model, lr=1.0)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    assert_goes_on(release, optimizer, saved["later"])


@each_optimizer
def test_a_state_has_the_keys_that_the_release_saved(release, name):
    """A distributed checkpoint is read key by key, and one that it lacks is an error."""
    old = torch.load(release / f"{name}-state.pt", weights_only=True)["optimizer"]
    optimizer = getattr(stiefel, name)(network(), **OPTIMIZERS[name])
    train(optimizer, 1)
    assert optimizer.param_groups[0].keys() == old["param_groups"][0].keys()
    new = optimizer.state_dict()
    assert new["param_groups"][0].keys() == old["param_groups"][0].keys()
    assert [s.keys() for s in new["state"].values()] == [
        old["state"][index].keys() for index in new["state"]
    ]


def test_an_enforced_state_goes_on(path):
    saved = torch.load(SECOND / "enforced-state.pt", weights_only=True)
    model, optimizer = snapshot.enforced()
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    for expected in saved["later"]:
        for found, wanted in zip(snapshot.train_enforced(model, optimizer), expected, strict=True):
            allowed = 1e-2 if wanted.dtype == torch.bfloat16 else 1e-12
            torch.testing.assert_close(found, wanted, rtol=0, atol=allowed)


def test_constraints_as_json_are_read_and_written_as_they_were():
    saved = json.loads((SECOND / "constraints.json").read_text())
    assert stiefel.get_constraints(network()) == saved
    model = stiefel.set_constraints(stiefel.unconstrain(network()), saved)
    assert stiefel.get_constraints(model) == saved


def test_pickled_groups_make_an_optimizer():
    groups = torch.load(SECOND / "groups.pt", weights_only=False)
    model = groups[0]["params"].module
    optimizer = stiefel.RiemannianSGD(groups, lr=0.05)
    params = [p for group in groups for p in group["params"]]
    before = model.tall.detach().clone()
    optimizer.step(grads=[p.detach().to_dense().flip(0) for p in params])
    assert not torch.equal(model.tall, before)
    assert stiefel.residuals(model)["tall"] < 1e-12


def test_pickled_layers_give_the_same_results_and_keep_their_constraints():
    samples = torch.load(SECOND / "layers.pt", weights_only=False)
    fresh = snapshot.layers()
    assert samples.keys() == fresh.keys()
    for name, (layer, x, expected) in samples.items():
        assert type(layer) is getattr(stiefel.nn, name)
        torch.testing.assert_close(layer(x), expected, rtol=0, atol=1e-12)
        assert stiefel.get_constraints(layer) == stiefel.get_constraints(fresh[name][0])
    rotated = samples["Rotated"][0]
    rotated.input_rotation.blocks.data.mul_(2)
    with pytest.warns(UserWarning, match="is not on Stiefel"):
        rotated.state_dict()
    with pytest.warns(UserWarning, match="is not on Stiefel"):
        pickle.dumps(rotated)


def test_pickled_penalties_give_the_same_results():
    samples = torch.load(SECOND / "penalties.pt", weights_only=False)
    assert [type(sample[0]) for sample in samples] == [stiefel.L1, stiefel.L1, stiefel.L21]
    for penalty, z, *expected in samples:
        torch.testing.assert_close([penalty(z), penalty.prox(z, 0.5)], expected, rtol=0, atol=1e-14)


def test_pickled_results_have_all_their_fields():
    old, new = torch.load(SECOND / "results.pt", weights_only=False), snapshot.results()
    for name, result in old.items():
        assert type(result) is type(new[name])
        for field in dataclasses.fields(result):
            assert type(getattr(result, field.name)) is type(getattr(new[name], field.name))
    assert old["one"].success and old["batch"].success.all()
    assert old["one"].fun == pytest.approx(1) and old["constrained"].fun == pytest.approx(1.25)


def test_a_pickled_table_is_the_one_that_its_file_gives():
    old = torch.load(SECOND / "table.pt", weights_only=False)
    new = stiefel.io.read_table(SECOND / "table.csv")
    assert type(old) is stiefel.io.Table
    assert (old.values.tolist(), old.names) == (new.values.tolist(), new.names)


def test_pickles_load_in_a_process_that_has_imported_nothing():
    files = [str(SECOND / f"{name}.pt") for name in ("layers", "table", "StiefelSGD-pickled")]
    code = f"import torch; print(*(type(torch.load(f, weights_only=False)) for f in {files}))"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert all(f"{name}'>" in loaded for name in ("dict", "Table", "StiefelSGD"))


def test_stored_layers_of_factors_give_the_same_results():
    saved = torch.load(FIXTURES / "composed-layers-v1.pt", weights_only=False)
    fresh = torch.nn.Sequential(
        stiefel.nn.IsometricConv2d(1, 8, 3, 2),
        torch.nn.Flatten(),
        stiefel.nn.Factored(torch.nn.Linear(8, 3)),
        stiefel.constrain(torch.nn.Linear(3, 2), gain=2),
    ).double()
    fresh.load_state_dict(saved["state"])
    for model in (saved["model"], fresh):
        torch.testing.assert_close(model(saved["x"]), saved["y"], rtol=0, atol=1e-12)
        assert max(stiefel.residuals(model).values()) < 1e-12
