_target_: datamodules.ssl.SimCLRDataModule
