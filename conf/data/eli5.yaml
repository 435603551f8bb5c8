_target_: datamodules.language.HuggingFaceDataModule
# Answers from the ELI5 forum, as text to model.
# The original ELI5 was withdrawn. This copy of ELI5-Category is the one that the Transformers tutorial uses.
# Set data_dir or dataset_path to load another with the same columns.
default_dataset: dany0407/eli5_category
text_column: answers.text
max_rows: 5000
val_fraction: 0.2
max_sequence_length: 128
