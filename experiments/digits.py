"""Classify scikit-learn's digits with orthogonal layers.

python experiments/digits.py [--optimizer StiefelMuon --lr 0.05] [--device cuda]
torchrun --nproc-per-node 2 experiments/digits.py [--fsdp]
"""

import argparse
import os

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn

import stiefel
from stiefel.nn import OrthogonalConv2d, OrthogonalLinear

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--optimizer", default="StiefelAdam")
parser.add_argument("--lr", type=float, default=0.02)
parser.add_argument("--epochs", type=int, default=20)
parser.add_argument("--device", type=torch.device, default="cpu")
parser.add_argument("--fsdp", action="store_true", help="shard the model, instead of copying it")
args = parser.parse_args()

rank, world, device = 0, 1, args.device
if "RANK" in os.environ:  # started by torchrun
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank, world = dist.get_rank(), dist.get_world_size()

torch.manual_seed(0)
digits = load_digits()
images = torch.tensor(digits.images / 8 - 0.6, dtype=torch.float32, device=device).unsqueeze(1)
labels = torch.tensor(digits.target, device=device)
train, test = torch.randperm(len(labels)).split([1408, len(labels) - 1408])

model = nn.Sequential(
    OrthogonalConv2d(1, 8, 3),
    nn.ReLU(),
    nn.Flatten(),
    OrthogonalLinear(8 * 6 * 6, 64),
    nn.ReLU(),
    nn.Linear(64, 10),
).to(device)
if world > 1 and args.fsdp:
    from torch.distributed.fsdp import fully_shard

    fully_shard(model, mesh=dist.init_device_mesh(device.type, (world,)))
elif world > 1:
    model = nn.parallel.DistributedDataParallel(model)

opt = getattr(stiefel, args.optimizer)(model, lr=args.lr)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(opt, args.epochs)
for _ in range(args.epochs):
    for batch in train[torch.randperm(len(train))].split(64):
        mine = batch[rank::world]
        opt.zero_grad()
        nn.functional.cross_entropy(model(images[mine]), labels[mine]).backward()
        opt.step()
    schedule.step()

with torch.no_grad():
    accuracy = (model(images[test]).argmax(1) == labels[test]).float().mean()
residual = max(stiefel.residuals(model).values())
if rank == 0:
    print(f"test accuracy {accuracy:.4f}, largest residual {residual:.1e}")
if dist.is_initialized():
    dist.destroy_process_group()
