"""Records what a release promises: its signatures, and samples of what users store with it.

    python -m tests.compatibility.snapshot FOLDER

Run it once on the commit of a release. A recorded folder never changes.
"""

import copy
import enum
import inspect
import json
import sys
from pathlib import Path

import torch
from torch import nn

import stiefel

SHAPE = (4, 4)
OPTIMIZERS = {
    "RiemannianSGD": {"lr": 0.05, "momentum": 0.9, "dampening": 0.1, "weight_decay": 0.01},
    "StiefelSGD": {"lr": 0.05, "momentum": 0.8, "nesterov": True},
    "RiemannianAdam": {"lr": 0.02, "weight_decay": 0.1, "decoupled_weight_decay": True},
    "StiefelAdam": {"lr": 0.02, "amsgrad": True, "capturable": True},
    "StiefelMuon": {"lr": 0.05, "weight_decay": 0.1},
    "StiefelAdamW": {"lr": 0.02, "scale": "matrix", "constrained_lr_scale": 2.0},
}


def manifolds():
    band = 3 * torch.eye(4).double() + torch.ones(3).diag(1) + torch.ones(3).diag(-1)
    return {
        "stiefel": stiefel.Stiefel(),
        "stiefel-polar": stiefel.Stiefel("polar", "euclidean"),
        "rotations": stiefel.SpecialOrthogonal("exp"),
        "grassmann": stiefel.Grassmann("qr"),
        "generalized-dense": stiefel.GeneralizedStiefel(band),
        "generalized-sparse": stiefel.GeneralizedStiefel(band.to_sparse()),
        "sphere": stiefel.Sphere(-2),
        "masked": stiefel.SparseSupport(torch.ones(SHAPE).tril()),
        "euclidean": stiefel.Euclidean(),
    }


def network():
    """A weight on each manifold, and each way to store a weight on Stiefel."""
    model = nn.Module()

    def add(name, shape, dtype=torch.float64, *manifold, **options):
        model.register_parameter(name, nn.Parameter(torch.randn(shape, dtype=dtype)))
        stiefel.constrain(model, name, *manifold, **options)

    for name, manifold in manifolds().items():
        add(name, (4, 2) if name == "grassmann" else SHAPE, torch.float64, manifold)
    add("tall", (5, 2))
    add("wide", (2, 5), torch.complex128)
    add("blocks", (6, 2), blocks=2)
    add("kernel", (2, 1, 2, 2), flatten=True)
    add("rounded", (4, 2), torch.bfloat16)
    model.sparse = nn.Parameter(torch.eye(3).double().to_sparse())
    return model


def train(optimizer, steps):
    """Steps on gradients that depend on the weights alone. Returns the weights."""
    params = optimizer.param_groups[0]["params"]
    for _ in range(steps):
        optimizer.step(grads=[(3 * p.detach().to_dense().flip(0) + 1).sin() for p in params])
    return [p.detach().to_dense().clone() for p in params]


def enforced():
    """A model with no sparse weight, and torch's AdamW keeping its constraints."""
    model = network()
    del model.sparse
    return model, stiefel.enforce(torch.optim.AdamW(model.parameters(), lr=0.02), model)


def train_enforced(model, optimizer):
    """One step as in `train`, from `.grad`. Returns the weights."""
    for p in model.parameters():
        p.grad = (3 * p.detach().flip(0) + 1).sin()
    optimizer.step()
    return [p.detach().clone() for p in model.parameters()]


def layers():
    """Each layer, with an input for it."""
    like = {"dtype": torch.float64}
    rotated = stiefel.nn.Rotated(nn.Linear(5, 4, **like), block_size=2, side="both")
    with torch.no_grad():
        for p in stiefel.nn.rotations(rotated).values():
            p.copy_(stiefel.Stiefel().random(*p.shape, **like))
    found = {
        "Rotated": (rotated, (3, 5)),
        "OrthogonalLinear": (stiefel.nn.OrthogonalLinear(5, 4, **like), (3, 5)),
        "OrthogonalConv2d": (stiefel.nn.OrthogonalConv2d(2, 3, 2, **like), (1, 2, 3, 3)),
        "OrthogonalRNN": (stiefel.nn.OrthogonalRNN(2, 3, **like), (4, 1, 2)),
        "SparseLinear": (stiefel.nn.SparseLinear(torch.randn(4, 5, **like).tril()), (3, 5)),
    }
    return {name: (layer, torch.randn(shape, **like)) for name, (layer, shape) in found.items()}


def results():
    """What `minimize` gives: for one problem, with a constraint, for a batch, and to a callback."""
    weights, sphere, states = torch.arange(1.0, 5).double(), stiefel.Sphere(), []
    x0 = sphere.random(3, 4, dtype=torch.float64)

    def fun(x):
        return (weights * x * x).sum(-1)

    half = {"type": "eq", "fun": lambda x: x[1] - 0.5}
    return {
        "one": stiefel.minimize(fun, x0[0], sphere, callback=states.append),
        "constrained": stiefel.minimize(fun, x0[0], sphere, constraints=half),
        "batch": stiefel.minimize(fun, x0, sphere, batch_dims=1),
        "state": states[0],
    }


def exercise(manifold, z):
    """The results of each method, at the point nearest to z."""
    x = manifold.project(z)
    v = manifold.gradient(x, z.flip(0))
    y = manifold.retract(x, v)
    others = manifold.tangent(x, z), manifold.inner(x, v, v), manifold.transport(x, y, v)
    return [x, v, y, manifold.residual(z), *others]


def signatures():
    """For each public name, its parameters as [name, kind, default], or None if it has none."""
    found = {}

    def visit(name, value):
        found[name] = None
        if inspect.ismodule(value):
            for member in value.__all__:
                visit(f"{name}.{member}", getattr(value, member))
            return
        if callable(value) and not isinstance(value, enum.EnumType):
            found[name] = [
                [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
                for p in inspect.signature(value).parameters.values()
            ]
        if inspect.isclass(value):
            own = [base for base in value.__mro__ if base.__module__.startswith("stiefel")]
            for member in sorted({key for base in own for key in vars(base) if key[0] != "_"}):
                visit(f"{name}.{member}", getattr(value, member))

    visit("stiefel", stiefel)
    visit("stiefel.solvers", stiefel.solvers)
    return found


def record(folder):
    torch.manual_seed(0)
    folder.mkdir(parents=True)
    rows = (f"{json.dumps(name)}: {json.dumps(value)}" for name, value in signatures().items())
    (folder / "signatures.json").write_text("{\n" + ",\n".join(rows) + "\n}\n")

    z = torch.randn(SHAPE, dtype=torch.float64)
    samples = {name: (m, repr(m), z, exercise(m, z)) for name, m in manifolds().items()}
    torch.save(samples, folder / "manifolds.pt")

    for name, settings in OPTIMIZERS.items():
        model = network()
        optimizer = getattr(stiefel, name)(model, **settings)
        train(optimizer, 3)
        torch.save(optimizer, folder / f"{name}-pickled.pt")
        saved = copy.deepcopy({"model": model.state_dict(), "optimizer": optimizer.state_dict()})
        later = [train(optimizer, 1) for _ in range(2)]
        torch.save({**saved, "later": later}, folder / f"{name}-state.pt")

    model, optimizer = enforced()
    for _ in range(3):
        train_enforced(model, optimizer)
    saved = copy.deepcopy({"model": model.state_dict(), "optimizer": optimizer.state_dict()})
    later = [train_enforced(model, optimizer) for _ in range(2)]
    torch.save({**saved, "later": later}, folder / "enforced-state.pt")

    (folder / "constraints.json").write_text(json.dumps(stiefel.get_constraints(network())) + "\n")
    torch.save(stiefel.param_groups(network()), folder / "groups.pt")
    with torch.no_grad():
        samples = {name: (layer, x, layer(x)) for name, (layer, x) in layers().items()}
    torch.save(samples, folder / "layers.pt")
    penalties = stiefel.L1(0.3), stiefel.L1(z[0].abs()), stiefel.L21(0.3, dim=-2)
    torch.save([(h, z, h(z), h.prox(z, 0.5)) for h in penalties], folder / "penalties.pt")
    torch.save(results(), folder / "results.pt")
    torch.save(_table(folder / "table.csv"), folder / "table.pt")


def _table(path):
    path.write_text("width,height\n1.5,2\n3,4\n")
    return stiefel.io.read_table(path)


if __name__ == "__main__":
    record(Path(sys.argv[1]))
