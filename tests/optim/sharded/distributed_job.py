"""Run by test_distributed.py, on two ranks and three: each case must match a single process."""

import copy
import os
import sys
import warnings
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import torch
import torch._dynamo  # which each rank would import for itself
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FullyShardedDataParallel,
    MixedPrecisionPolicy,
    fully_shard,
)
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Shard, distribute_tensor

import stiefel
from stiefel.constraints._layout import local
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
    stiefel.constrain(model[3], blocks=5, gain=1.5)
    stiefel.constrain(model[4], manifold=stiefel.Sphere())
    return stiefel.constrain(model, "2.weight", stiefel.SparseSupport(torch.ones(3, 5).tril()))


def shard(model, mesh=None, **options):
    mesh = mesh or init_device_mesh("cpu", (dist.get_world_size(),))
    fully_shard(model[1], mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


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


def train(model, opt, inputs, steps=2):
    for _ in range(steps):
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
    off = pytest.raises(ValueError, match=r"1\.weight is not on Stiefel")
    with off, warnings.catch_warnings(action="ignore"):  # the guard may see it first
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


def batches(dtype=torch.float64):
    """The inputs of all ranks, and this one's."""
    inputs = torch.randn(12, 4, generator=torch.Generator().manual_seed(0)).to(dtype)
    return inputs, inputs.chunk(dist.get_world_size())[dist.get_rank()]


def check_steps_beside_copies(make):
    """The modules hold FSDP's copies during each step, and the shards are offloaded."""
    (inputs, mine), alone = batches(), network(0)
    model = shard(network(0), offload_policy=CPUOffloadPolicy(pin_memory=False))
    model.set_reshard_after_backward(False)
    opt, reference = make(model), make(alone)
    for _ in range(2):
        train(model, opt, mine, steps=1)
        assert not hasattr(model[1].weight, "device_mesh")
        model[1].reshard()
        model.reshard()
    train(alone, reference, inputs)
    torch.testing.assert_close(weights(model), weights(alone), rtol=0, atol=1e-10)


def check_calls_after_evaluating():
    """A forward pass with no backward pass leaves copies, here rounded ones, in the modules."""
    model = shard(network(0), mp_policy=MixedPrecisionPolicy(torch.bfloat16)).eval()
    (_, mine), start, real = batches(), weights(model), list(model.parameters())
    with torch.no_grad():
        expected = model(mine)
        assert model[0].weight is not real[0]
        assert max(stiefel.residuals(model).values()) < 1e-12
        assert list(map(id, OPTIMIZERS["sgd"](model).param_groups[0]["params"])) == list(
            map(id, real)
        )
        model.reshard()
        real[0].mul_(3)
        assert not torch.equal(model(mine), expected)
        assert stiefel.residuals(model[0])["weight"] == pytest.approx(8)
        stiefel.project_(model)
        assert torch.equal(model(mine), expected)
        assert "5.weight" in stiefel.residuals(stiefel.constrain(model, "5.weight"))
        assert real[-2].full_tensor().norm().item() == pytest.approx(1)
        model(mine)
        assert "5.weight" not in stiefel.residuals(stiefel.unconstrain(model, "5.weight"))
    torch.testing.assert_close(weights(model)[:-3], start[:-3])


def check_half_precision_resume(folder):
    """The master and the state come back unrounded, or there is a warning."""
    _, mine = batches(torch.bfloat16)

    def fresh(seed):
        return shard(network(seed)[:3].bfloat16())

    def resume(model, opt, saved, options):
        state = dict(zip("mo", get_state_dict(model, opt, options=options), strict=True))
        dcp.load(state, checkpoint_id=saved)
        each = {"model_state_dict": state["m"], "optim_state_dict": state["o"]}
        set_state_dict(model, opt, **each, options=options)

    for name, flat in [("adam", False), ("enforced", True), ("enforced", False)]:
        saved, options = (
            folder / f"{name}-{flat}",
            StateDictOptions(flatten_optimizer_state_dict=flat),
        )
        model, other = fresh(0), fresh(1)
        opt, resumed = OPTIMIZERS[name](model), OPTIMIZERS[name](other)
        train(model, opt, mine, steps=1)
        state = get_state_dict(model, opt, options=options)
        dcp.save(dict(zip("mo", state, strict=True)), checkpoint_id=saved)
        resume(other, resumed, saved, options)
        train(model, opt, mine, steps=1)
        train(other, resumed, mine, steps=1)
        for p, q in zip(model.parameters(), other.parameters(), strict=True):
            ours, theirs = (
                {k: local(t) for k, t in s.items()} for s in (opt.state[p], resumed.state[q])
            )
            torch.testing.assert_close(theirs, ours, rtol=0, atol=0)
    other = fresh(1)
    late = torch.optim.AdamW(other.parameters())
    resume(other, late, saved, options)
    with pytest.warns(UserWarning, match="no float32 master.*enforce before"):
        train(other, stiefel.enforce(late, other), mine, steps=1)


def check_the_guard():
    """It warns on every rank, also of a weight of which some hold nothing."""
    model = stiefel.constrain(shard(network(0)), "5.weight")
    opt = torch.optim.AdamW(model.parameters(), 0.02)
    with pytest.warns(UserWarning, match=r"^0\.weight \(like 5 more.*AdamW.*enforce"):
        train(model, opt, batches()[1])
    model.cpu()  # which swaps each sharded tensor, and so fails if a weak reference to it is left


def check_a_frozen_weight_that_is_off():
    for name in ("enforced", "adam"):
        model = network(0)
        model[0].requires_grad_(False).weight.mul_(2)
        model = shard(model)
        with pytest.warns(UserWarning, match=r"^0\.weight is frozen and not on"):
            train(model, OPTIMIZERS[name](model), batches()[1])


def check_an_optimizer_of_gathered_copies():
    model = shard(network(0), reshard_after_forward=False)
    with torch.no_grad():
        model(batches()[1])
    opt = torch.optim.AdamW(model.parameters(), 0.02)
    with pytest.warns(UserWarning, match="is not being trained"):
        train(model, opt, batches()[1])


def check_replaced_shards():
    model = shard(network(0))
    opt = OPTIMIZERS["sgd"](model)
    model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
    with pytest.raises(RuntimeError, match=r"0\.weight was replaced"):
        train(model, opt, batches()[1])


def check_fsdp1_is_refused():
    for original in (True, False):
        inner = network(0)
        early, ours = OPTIMIZERS["enforced"](inner), OPTIMIZERS["adam"](inner)
        model = FullyShardedDataParallel(
            inner, device_id=torch.device("cpu"), use_orig_params=original
        )
        calls = [
            stiefel.residuals,
            stiefel.project_,
            OPTIMIZERS["adam"],
            partial(stiefel.enforce, early),
        ]
        for module in (model, inner, inner[0]):
            for call in calls:
                with pytest.raises(TypeError, match=r"FSDP1.*weight.*fully_shard"):
                    call(module)
        with pytest.raises(TypeError, match="FSDP1"):
            stiefel.constrain(inner, "5.weight")
        model(batches()[1]).sum().backward()
        for opt in (early, ours) if original else ():
            with pytest.raises(TypeError, match="FSDP1"), warnings.catch_warnings(action="ignore"):
                opt.step()
        if not original:  # its own weights then get no gradients
            with pytest.warns(UserWarning, match="fully_shard in place of FullySharded"):
                ours.step()
    model = FullyShardedDataParallel(network(0), device_id=torch.device("cpu"))
    with pytest.warns(UserWarning, match="fully_shard in place of FullyShardedDataParallel"):
        torch.optim.AdamW(model.parameters()).step()


def check_composed_layers():
    """The layers that are built from constrained factors, and a pattern that changes under DDP."""
    for wrap in (shard, nn.parallel.DistributedDataParallel):
        torch.manual_seed(0)
        alone = nn.Sequential(
            nn.Unflatten(1, (1, 2, 2)),
            stiefel.nn.IsometricConv2d(1, 8, 3, 2),
            stiefel.nn.Rotated(nn.Conv2d(8, 5, 1), 4),
            nn.Flatten(),
            stiefel.nn.Factored(nn.Linear(5, 4), 3, "fixed"),
            nn.Linear(4, 4) if wrap is shard else stiefel.nn.SparseLinear(torch.eye(4)),
        ).double()
        model, (inputs, mine) = wrap(copy.deepcopy(stiefel.project_(alone))), batches()
        for each, batch in ((alone, inputs), (model, mine)):
            train(each, opt := OPTIMIZERS["adam"](each), batch)
            if wrap is not shard:
                stiefel.set_support(each, "5", torch.eye(4).flip(0), opt)
            train(each, opt, batch)
        torch.testing.assert_close(weights(model), weights(alone), rtol=0, atol=1e-10)
        torch.testing.assert_close(model.eval()(inputs), alone(inputs))
    with pytest.raises(ValueError, match="can't follow another number of entries"):
        stiefel.set_support(model, "5", torch.ones(4, 4))


def on_three_ranks(root):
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


def on_two_ranks(root):
    for name in ("adam", "enforced"):
        check_sharded_errors(*check(shard, OPTIMIZERS[name], root / f"fsdp-{name}"))
        check_steps_beside_copies(OPTIMIZERS[name])
    check_composed_layers()
    check_calls_after_evaluating()
    check_half_precision_resume(root / "half")
    check_the_guard()
    check_a_frozen_weight_that_is_off()
    check_an_optimizer_of_gathered_copies()
    check_replaced_shards()
    check_fsdp1_is_refused()
    check_zero_redundancy()


def on_rank(rank, ranks, job, root):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks))
    store, patience = (root / f"store-{ranks}").as_uri(), timedelta(minutes=2)
    dist.init_process_group("gloo", store, patience, ranks, rank)
    warnings.filterwarnings("error", ".*(without its constraint|not being trained|float32 master)")
    job(root)
    print(f"rank {rank} of {ranks} agrees", flush=True)
    dist.barrier()
    dist.destroy_process_group()


def launch(job, ranks):
    """Fork the ranks, which then share the cost of importing."""
    arguments = ranks, job, Path(sys.argv[1])
    torch.multiprocessing.start_processes(on_rank, arguments, ranks, start_method="fork")


if __name__ == "__main__":
    schedule._LEAST = 1  # so that these few weights take several buckets
    launch(on_two_ranks, 2)
    launch(on_three_ranks, 3)
