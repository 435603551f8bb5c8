# Two processes on the CPU, to try distributed training without GPUs.
accelerator: cpu
strategy: ddp
devices: 2
