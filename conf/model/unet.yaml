_target_: datamodules.models.unet.UNet
