_target_: datamodules.language.DummyDataModule
