"""A script as users write them, which knows nothing of the trainer. Its options choose among common habits."""

import argparse
import copy
import os
import sys
import time
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import nn, save
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

parser = argparse.ArgumentParser()
parser.add_argument("--parallel", choices=["ddp", "fsdp", "dp"])
parser.add_argument("--spawn", action="store_true")
parser.add_argument("--workers", type=int, default=0)
parser.add_argument("--accumulate", type=int, default=1)
parser.add_argument("--device", default="cpu")
parser.add_argument("--compile", action="store_true")
parser.add_argument("--exit", type=int, default=0)
parser.add_argument("--out", default="weights.pt")
args = parser.parse_args()


class Points(torch.utils.data.Dataset):
    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        time.sleep(0.001)
        return torch.randn(8) + index % 2, index % 2


def train(rank=None):
    if rank is not None:
        dist.init_process_group("gloo", f"file://{os.path.abspath(args.out)}.store", rank=rank, world_size=2)
    elif args.parallel in ("ddp", "fsdp"):
        dist.init_process_group("nccl" if args.device == "cuda" else "gloo")
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(0.1), nn.Linear(16, 2)).to(args.device)
    model = net
    if args.parallel == "ddp":
        model = DistributedDataParallel(net)
    elif args.parallel == "dp":
        model = nn.DataParallel(net, [0, 0])
    elif args.parallel == "fsdp":
        from torch.distributed.fsdp import fully_shard

        fully_shard(net, mesh=dist.init_device_mesh(args.device, (dist.get_world_size(),)))
    if args.compile:
        model = torch.compile(model, backend="aot_eager")
    optimizer = torch.optim.AdamW(model.parameters())
    scaler = torch.amp.GradScaler(args.device, enabled=args.parallel != "fsdp")
    points = Points(96)
    sampler = DistributedSampler(points) if dist.is_initialized() else None
    loader = DataLoader(points, 4, shuffle=sampler is None, sampler=sampler, num_workers=args.workers)
    held_out = DataLoader(Points(40), 10)

    for _ in range(3):
        model.train()
        for number, (inputs, labels) in enumerate(loader, 1):
            is_last = number % args.accumulate == 0
            with model.no_sync() if args.parallel == "ddp" and not is_last else nullcontext():
                loss = nn.functional.cross_entropy(model(inputs.to(args.device)), labels.to(args.device))
                scaler.scale(loss / args.accumulate).backward()
            if is_last:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
        model.eval()
        with torch.no_grad():
            score = sum(model(inputs.to(args.device)).mean() for inputs, _ in held_out)
        if dist.is_initialized():
            dist.all_reduce(score)
        weights = {name: getattr(value, "full_tensor", value.clone)() for name, value in net.state_dict().items()}
        if not dist.is_initialized() or dist.get_rank() == 0:
            save(weights, args.out)
            if args.parallel != "fsdp":
                save(copy.deepcopy(net), "whole_model.pt")
    if dist.is_initialized() and not args.spawn:
        dist.destroy_process_group()
        time.sleep(0.5)  # A rank can abort if Python exits right after a gloo collective.


if __name__ == "__main__":
    print("arguments:", sys.argv)
    if args.spawn:
        torch.multiprocessing.spawn(train, nprocs=2)
    else:
        train()
    sys.exit(args.exit)
