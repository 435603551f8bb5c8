_target_: datamodules.models.simclr.SimCLR
arch: resnet18
