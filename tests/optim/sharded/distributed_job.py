"""Run under torchrun by test_distributed.py: each case must match a single process."""

import copy
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Shard, distribute_tensor

import stiefel
from stiefel.optim._sharded import schedule

OPTIMIZERS = {
    "sgd": lambda model: stiefel.StiefelSGD(model, 0.05, 0.9),
    "adam": lambda model: stiefel.StiefelAdam(model, 0.02, weight_decay=0.1),
    "muon": lambda model: stiefel.StiefelMuon(model, 0.02),
    "capturable": lambda model: stiefel.StiefelAdamW(model, 0.02, amsgrad=True, capturable=True),
    "enforced": lambda model: stiefel.enforce(torch.optim.AdamW(model.parameters(), 0.02), model),
}


def network(seed):
    """Odd sizes, so that the shards are uneven."""
    torch.manual_seed(seed)
    sizes = [(4, 9), (9, 5), (5, 3), (3, 10), (10, 2), (2, 1)]
    model = nn.Sequential(*(nn.Linear(*size, dtype=torch.float64) for size in sizes))
    stiefel.constrain(model[0], blocks=3)
    stiefel.constrain(model[1])
    stiefel.constrain(model[3], blocks=5)
    stiefel.constrain(model[4], manifold=stiefel.Sphere())
    return stiefel.constrain(model, "2.weight", stiefel.SparseSupport(torch.ones(3, 5).tril()))


def shard(model, mesh=None):
    mesh = mesh or init_device_mesh("cpu", (dist.get_world_size(),))
    fully_shard(model[1], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def replicate(model):
    """Hybrid sharding, with one shard."""
    names = "replicas", "shards"
    return shard(model, init_device_mesh("cpu", (dist.get_world_size(), 1), mesh_dim_names=names))


def by_columns(model):
    def placement(p):
        return Shard(1) if p.ndim == 2 and p.shape[1] % dist.get_world_size() == 0 else None

    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    return fully_shard(model, mesh=mesh, shard_placement_fn=placement)


def from_meta(wrap):
    """A model as a large job resumes it: with whatever its memory held."""
    model = wrap(network(1).to("meta")).to_empty(device="cpu")
    with torch.no_grad():
        for p in model.parameters():
            p.fill_(torch.nan)
    return model


def train(model, opt, inputs):
    for _ in range(3):
        opt.zero_grad()
        (model(inputs).sin() - 0.5).square().mean().backward()
        stiefel.clip_grad_norm_(model, 0.2)
        opt.step()


def weights(model):
    whole = [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]
    return torch.cat([p.detach().flatten() for p in whole])


def check(wrap, make, folder):
    alone, own = network(0), folder / str(dist.get_world_size())
    inputs = torch.randn(12, 4, dtype=torch.float64)
    mine = inputs.chunk(dist.get_world_size())[dist.get_rank()]
    model = wrap(copy.deepcopy(alone))
    opt, reference = make(model), make(alone)
    train(model, opt, mine)
    dcp.save(dict(zip("mo", get_state_dict(model, opt), strict=True)), checkpoint_id=own)
    train(model, opt, mine)
    for _ in range(2):
        train(alone, reference, inputs)
    result = weights(model)
    torch.testing.assert_close(result, weights(alone), rtol=0, atol=1e-10)
    assert max(stiefel.residuals(model).values()) < 1e-12
    replicas = [torch.empty_like(result) for _ in range(dist.get_world_size())]
    dist.all_gather(replicas, result)
    assert all(torch.equal(result, replica) for replica in replicas)

    # The checkpoint resumes bit for bit, in a model that isn't distributed, and on other ranks.
    # DDP reorders its buckets after the first step, which shows in a sum of three.
    reordered = isinstance(model, nn.parallel.DistributedDataParallel) and dist.get_world_size() > 2
    cases = [(wrap(network(1)), own, mine, 1e-14 * reordered), (network(1), own, inputs, 1e-10)]
    if wrap is shard and not opt.defaults.get("capturable"):
        cases += [(from_meta(wrap), saved, mine, 1e-10) for saved in sorted(folder.iterdir())]
    for other, saved, batch, tolerance in cases:
        resumed = make(other)
        state = dict(zip("mo", get_state_dict(other, resumed), strict=True))
        dcp.load(state, checkpoint_id=saved)
        set_state_dict(other, resumed, model_state_dict=state["m"], optim_state_dict=state["o"])
        train(other, resumed, batch)
        torch.testing.assert_close(weights(other), result, rtol=0, atol=tolerance)

    if not isinstance(opt, torch.optim.AdamW):
        with pytest.raises(RuntimeError, match=r"bypass the averaging.*backward"):
            opt.step(loss=torch.ones((), requires_grad=True))
    return model, opt


def snapshot(model, opt):
    state = [t for entry in opt.state.values() for t in entry.values()]
    tensors = [t.full_tensor() if hasattr(t, "full_tensor") else t for t in state]
    return copy.deepcopy([weights(model), *tensors])


def check_sharded_errors(model, opt):
    """A NaN in one rank's shard stops every rank, and project_ works on shards."""
    before = snapshot(model, opt)
    for param, name in [(model[0].bias, "0.bias"), *((model[i].weight, i) for i in range(5))]:
        if dist.get_rank() == 1:
            param.grad.to_local()[0] = torch.nan
        with pytest.raises(FloatingPointError, match=f"gradient of {name}"):
            opt.step()
        param.grad.zero_()
    torch.testing.assert_close(snapshot(model, opt), before, rtol=0, atol=0)
    with torch.no_grad():
        model[1].weight.mul_(3)
    with pytest.raises(ValueError, match=r"1\.weight is not on Stiefel"):
        opt.step()
    torch.testing.assert_close(weights(stiefel.project_(model)), before[0])


def check_skipping(model, opt):
    """Every rank skips a capturable parameter with a NaN in one shard, and counts that."""
    for count, param in enumerate([model[0].bias, model[0].weight], 1):
        before = param.full_tensor()
        if dist.get_rank() == 1:
            param.grad.to_local()[0] = torch.nan
        opt.step()
        param.grad.zero_()
        assert torch.equal(param.full_tensor(), before)
        assert opt.skipped_steps == count


def check_warm_up_with_an_empty_shard():
    """At a rate of zero, only the ranks that hold a row can tell that there is a gradient."""
    layer = stiefel.constrain(nn.Linear(4, 1))
    fully_shard(layer, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    train(layer, stiefel.enforce(torch.optim.AdamW(layer.parameters(), 0), layer), torch.ones(2, 4))
    assert stiefel.residuals(layer)["weight"] <= 1e-5


def check_other_dtypes():
    """With whole gradients, which each rank cuts for itself."""
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for dtype in (torch.bfloat16, torch.float32):
        torch.manual_seed(0)
        alone = stiefel.constrain(nn.Conv2d(2, 7, 3, bias=False, dtype=dtype))
        model = fully_shard(copy.deepcopy(alone), mesh=mesh)
        ours, enforced = ([OPTIMIZERS[k](m) for m in (alone, model)] for k in ("adam", "enforced"))
        for _ in range(3):
            g = torch.randn_like(alone.weight)
            for opt in ours:
                opt.step(grads=[g])
        torch.testing.assert_close(weights(model), weights(alone))
        for _ in range(3):
            alone.weight.grad = torch.randn_like(g)
            model.weight.grad = distribute_tensor(alone.weight.grad, mesh, [Shard(0)])
            for opt in enforced:
                opt.step()
        torch.testing.assert_close(weights(model), weights(alone))


class Block(nn.Linear):
    def forward(self, x, rotation):
        return super().forward(x @ rotation)


class Rotated(nn.Module):
    """The manual's way to share one rotation between sharded blocks."""

    def __init__(self):
        super().__init__()
        self.rotation = nn.Parameter(torch.eye(5))
        self.blocks = nn.ModuleList(Block(5, 5) for _ in range(2))

    def forward(self, x):
        for block in self.blocks:
            x = block(x, self.rotation)
        return x


def check_shared_rotation():
    torch.manual_seed(0)
    alone, inputs = stiefel.constrain(Rotated(), "rotation"), torch.randn(12, 5)
    model, mesh = copy.deepcopy(alone), init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    train(alone, OPTIMIZERS["sgd"](alone), inputs)
    train(model, OPTIMIZERS["sgd"](model), inputs.chunk(dist.get_world_size())[dist.get_rank()])
    torch.testing.assert_close(weights(model), weights(alone))


def check_zero_redundancy():
    xs = [nn.Parameter(stiefel.Stiefel().random(4, 2)) for _ in range(3)]
    with pytest.raises(TypeError, match=r"ZeroRedundancyOptimizer can't.*fully_shard"):
        ZeroRedundancyOptimizer(xs, stiefel.StiefelSGD, lr=0.1)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    root = Path(sys.argv[1])
    schedule._LEAST = 1  # so that these few weights take several buckets
    for name, make in OPTIMIZERS.items():
        check_errors = check_skipping if name == "capturable" else check_sharded_errors
        check_errors(*check(shard, make, root / f"fsdp-{name}"))
    check(nn.parallel.DistributedDataParallel, OPTIMIZERS["adam"], root / "ddp")
    check_sharded_errors(*check(replicate, OPTIMIZERS["adam"], root / "hybrid"))
    check(nn.parallel.DistributedDataParallel, OPTIMIZERS["enforced"], root / "ddp-enforced")
    check(by_columns, OPTIMIZERS["adam"], root / "columns")
    check_warm_up_with_an_empty_shard()
    check_other_dtypes()
    check_shared_rotation()
    check_zero_redundancy()
    print(f"rank {dist.get_rank()} agrees")
    dist.destroy_process_group()
