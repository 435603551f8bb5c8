_target_: datamodules.models.gpt.GPT
