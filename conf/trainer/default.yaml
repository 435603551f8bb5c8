# Arguments of Lightning's Trainer. The other files here change these.
accelerator: auto
devices: 1 # Under torchrun or srun, as many as they start.
log_every_n_steps: 10
logger:
  _target_: lightning.pytorch.loggers.CSVLogger
  save_dir: ${run_dir}
  name: logs
