"""A workload as a hand-written PyTorch loop."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
import workloads

workload, arguments = workloads.arguments()
if workloads.PROCESSES > 1:
    dist.init_process_group("gloo")
network = workloads.for_peers(arguments.network, arguments.device)
forward = torch.compile(network, dynamic=False) if arguments.compile else network
images, labels = workloads.load(arguments.data, "train", arguments.device)
parameters, shards = list(network.parameters()), torch.randperm(len(images)).view(workload.clients, -1)
weights, cohorts = [tensor.detach().clone() for tensor in parameters], torch.Generator().manual_seed(arguments.seed)
round_ends = []
for _ in range(arguments.rounds):
    total = torch.zeros(sum(tensor.numel() for tensor in weights), device=arguments.device)
    cohort = torch.randperm(workload.clients, generator=cohorts)[: workload.cohort]
    for shard in shards[cohort[workloads.RANK :: workloads.PROCESSES]]:
        torch._foreach_copy_([tensor.data for tensor in parameters], weights)
        optimizer = workloads.make_optimizer(workload, parameters, workload.lr)
        for _ in range(workload.epochs):
            for rows in shard[torch.randperm(len(shard))].split(workload.batch_size):
                optimizer.zero_grad()
                with torch.autocast(arguments.device, torch.bfloat16, enabled=arguments.bf16):
                    loss = F.cross_entropy(forward(images[rows]), labels[rows])
                loss.backward()
                optimizer.step()
        total += torch.cat([tensor.detach().flatten() for tensor in parameters])
    if workloads.PROCESSES > 1:
        dist.all_reduce(total)
    for weight, part in zip(
        weights, (total / workload.cohort).split([tensor.numel() for tensor in weights]), strict=True
    ):
        weight.copy_(part.view(weight.shape))
    round_ends.append(workloads.now())
torch._foreach_copy_([tensor.data for tensor in parameters], weights)
workloads.report(round_ends, network, arguments.data)
