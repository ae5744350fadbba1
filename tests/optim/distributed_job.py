"""Run under torchrun by test_distributed.py: each case must match a single process."""

import copy
import sys

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import stiefel

OPTIMIZERS = {
    "sgd": lambda model: stiefel.StiefelSGD(model, 0.05, 0.9),
    "adam": lambda model: stiefel.StiefelAdam(model, 0.02, weight_decay=0.1),
    "muon": lambda model: stiefel.StiefelMuon(model, 0.02),
}


def network(seed):
    """Odd sizes, so that the shards are uneven."""
    torch.manual_seed(seed)
    sizes = [(4, 9), (9, 5), (5, 3), (3, 1)]
    model = nn.Sequential(*(nn.Linear(*size, dtype=torch.float64) for size in sizes))
    stiefel.constrain(model[0], blocks=3)
    stiefel.constrain(model[1])
    return stiefel.constrain(model, "2.weight", stiefel.SparseSupport(torch.ones(3, 5).tril()))


def shard(model):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    fully_shard(model[1], mesh=mesh)
    return fully_shard(model, mesh=mesh)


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
    alone = network(0)
    inputs = torch.randn(8, 4, dtype=torch.float64)
    mine = inputs.chunk(2)[dist.get_rank()]
    model = wrap(copy.deepcopy(alone))
    opt, reference = make(model), make(alone)
    train(model, opt, mine)
    dcp.save(dict(zip("mo", get_state_dict(model, opt), strict=True)), checkpoint_id=folder)
    train(model, opt, mine)
    for _ in range(2):
        train(alone, reference, inputs)
    result = weights(model)
    torch.testing.assert_close(result, weights(alone), rtol=0, atol=1e-10)
    assert max(stiefel.residuals(model).values()) < 1e-12
    replicas = [torch.empty_like(result) for _ in range(2)]
    dist.all_gather(replicas, result)
    assert torch.equal(*replicas)

    # The checkpoint resumes bit for bit, and also in a model that isn't distributed.
    for other, batch, tolerance in ((wrap(network(1)), mine, 0), (network(1), inputs, 1e-10)):
        resumed = make(other)
        state = dict(zip("mo", get_state_dict(other, resumed), strict=True))
        dcp.load(state, checkpoint_id=folder)
        set_state_dict(other, resumed, model_state_dict=state["m"], optim_state_dict=state["o"])
        train(other, resumed, batch)
        torch.testing.assert_close(weights(other), result, rtol=0, atol=tolerance)

    with pytest.raises(RuntimeError, match=r"bypass the averaging.*backward"):
        opt.step(loss=torch.ones((), requires_grad=True))
    return model, opt


def check_sharded_errors(model, opt):
    """A NaN in one rank's shard stops every rank, and project_ works on shards."""
    before = weights(model)
    for param in (model[0].bias, model[0].weight):
        if dist.get_rank() == 1:
            param.grad.to_local()[0] = torch.nan
        with pytest.raises(FloatingPointError, match="gradient of 0"):
            opt.step()
        param.grad.zero_()
    assert torch.equal(weights(model), before)
    with torch.no_grad():
        model[1].weight.mul_(3)
    with pytest.raises(ValueError, match=r"1\.weight is not on Stiefel"):
        opt.step()
    torch.testing.assert_close(weights(stiefel.project_(model)), before)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for name, make in OPTIMIZERS.items():
        check(nn.parallel.DistributedDataParallel, make, f"{sys.argv[1]}/ddp-{name}")
        check_sharded_errors(*check(shard, make, f"{sys.argv[1]}/fsdp-{name}"))
    print(f"rank {dist.get_rank()} agrees")
    dist.destroy_process_group()
