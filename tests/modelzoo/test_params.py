"""ModelZoo params: the three loader functions, and the `data:` section that a file stands for."""

from itertools import islice

import numpy as np
import pytest
import torch
import yaml
from omegaconf import OmegaConf

import datamodules
from datamodules import eval_input_dataloader, inference_input_dataloader, train_input_dataloader
from datamodules.errors import ConfigError
from datamodules.modelzoo import data_config
from datamodules.registry import PROCESSORS, resolve_target
from tests.language.tokens import make_samples, numbers, whole, write_byte_tokenizer, write_h5

MAP = {"data_processor": "GptHDF5MapDataProcessor", "batch_size": 4}


def module_for(params):
    settings = data_config(params)
    return resolve_target(settings.pop("_target_"))(**settings)


def demo(processor):
    return str(datamodules.create(processor, data_dir="demo").roots[0])


@pytest.mark.parametrize("rows", [3, 5])
def test_batches_are_the_stored_rows_in_int32(tmp_path, backend, rows):
    data = make_samples(10, rows=rows)
    section = MAP | {"data_dir": str(write_h5(tmp_path / "a.h5", data)), "backend": backend, "shuffle": True}
    found = whole(eval_input_dataloader({"eval_input": section}))
    names = ["input_ids", "attention_mask", "labels", "attention_span", "position_ids"][:rows]
    assert set(found) == set(names) and {values.dtype.name for values in found.values()} == {"int32"}
    assert np.array_equal(np.stack([found[name] for name in names], axis=1), data)


def test_each_pass_reshuffles_all_of_the_data_and_ranks_share_the_batch(tmp_path):
    section = MAP | {"data_dir": str(write_h5(tmp_path / "a.h5", make_samples(200))), "shuffle": True, "repeat": True}
    loader = train_input_dataloader(OmegaConf.create({"train_input": section | {"micro_batch_size": "auto"}}))
    first, second = numbers(loader), numbers(loader)
    assert first != second and sorted(first) == sorted(second) == list(range(200))
    assert len(next(iter(loader.shard(1, 2)))["input_ids"]) == 2
    del section["shuffle"]
    assert numbers(train_input_dataloader({"trainer": {"fit": {"train_dataloader": section}}})) == list(range(200))


def test_prompts_are_padded_with_the_start_token(tmp_path):
    section = MAP | {"data_dir": str(write_h5(tmp_path / "a.h5", make_samples(3)[:, 0])), "pad_last": True}
    (batch,) = inference_input_dataloader({"inference_input": section, "model": {"start_token": 999}})
    assert list(batch) == ["input_ids"] and batch["input_ids"][:, 0].tolist() == [0, 100, 200, 999]


def test_text_pads_labels_with_the_pad_id_and_validates_on_its_own_list(tmp_path):
    common = {"data_processor": "GptTextDataProcessor", "batch_size": 1, "max_sequence_length": 5}
    params = {}
    for name, text in (("train_input", "ab"), ("eval_input", "c")):
        (tmp_path / f"{name}.txt").write_text(text)
        (listing := tmp_path / f"{name}.list").write_text(f"{tmp_path}/{name}.txt\n")
        params[name] = common | write_byte_tokenizer(tmp_path) | {"metadata_files": str(listing)}
    assert {name: values.tolist() for name, values in whole(train_input_dataloader(params)).items()} == {
        "input_ids": [[256, 97, 98, 256, 256]],
        "labels": [[97, 98, 256, 256, 256]],
        "attention_mask": [[1, 1, 1, 0, 0]],
    }
    assert whole(eval_input_dataloader(params))["labels"][0, 0] == 99
    assert whole(module_for(params).val_dataloader())["labels"].tolist() == [[99, 256, -100, -100, -100]]


def test_one_module_trains_and_validates_on_the_two_sections_subsets(tmp_path):
    section = MAP | {"data_dir": str(write_h5(tmp_path / "a.h5", make_samples(20)))}
    evaluation = section | {"data_subset": "0.8-1", "batch_size": 2, "num_samples": 3, "num_workers": 1}
    module = module_for({"train_input": section | {"data_subset": "0-0.8"}, "eval_input": evaluation})
    assert numbers(module.train_dataloader()) == list(range(16))
    assert numbers(module.val_dataloader()) == [16, 17, 18] and len(module.val_dataloader()) == 2


def test_the_evaluation_batch_is_shared_among_ranks_too(tmp_path):
    section = MAP | {"data_dir": str(write_h5(tmp_path / "a.h5", make_samples(100)))}
    evaluation = section | {"data_subset": "0.5-1", "batch_size": 10}
    module = module_for({"train_input": section | {"data_subset": "0-0.5"}, "eval_input": evaluation})
    assert [module.val_dataloader().shard(0, ranks).batch_size for ranks in (1, 2, 4)] == [10, 5, 3]
    module.val_batch_size = 7
    assert module.val_dataloader().shard(0, 2).batch_size == 7


@pytest.mark.parametrize("processor", PROCESSORS)
def test_every_processor_gives_modelzoos_batches(processor):
    section = {"data_processor": processor, "data_dir": "demo", "batch_size": 2, "num_workers": 0}
    params = {"train_input": section, "eval_input": section, "model": {"loss": "ssce", "mixed_precision": True}}
    loaders = train_input_dataloader(params), eval_input_dataloader(params), module_for(params).val_dataloader()
    for loader, integer in zip(loaders, (torch.int32, torch.int32, torch.int64), strict=True):
        batch = next(iter(loader))
        inputs, target = (batch["input_ids"], batch["labels"]) if isinstance(batch, dict) else batch
        assert (len(inputs), target.dtype) == (2, integer)
        assert inputs.dtype == (integer if isinstance(batch, dict) else torch.float16)


def test_the_model_section_sets_loss_and_precision_and_pictures_stay_whole():
    section = {"data_processor": "CityscapesDataProcessor", "data_dir": demo("cityscapes"), "batch_size": 2}
    section |= {"image_shape": [16, 32, 3], "num_classes": 20, "loss": "ssce", "normalize_data_method": "zero_one"}
    init = {"model": {"loss": "multilabel_bce"}, "precision": {"fp16_type": "cbfloat16"}}
    params = {"trainer": {"init": init, "fit": {"train_dataloader": section}}}
    image, target = next(iter(train_input_dataloader(params)))
    assert (image.shape, image.dtype, target.shape) == ((2, 3, 16, 32), torch.bfloat16, (2, 20, 16, 32))
    assert data_config(params)["augment_data"] == "modelzoo"


SEVERSTAL = {"data_processor": "SeverstalBinaryClassDataProcessor", "data_dir": "."}


@pytest.mark.parametrize(
    ("params", "cause"),
    [
        ({"model": {}}, "no train_input or trainer.fit.train_dataloader"),
        ({"train_input": "text"}, "must hold keys and values"),
        ({"train_input": {"data_processor": "os.system"}}, "Choose from"),
        ({"train_input": MAP | {"_target_": "os.system"}}, "train_input._target_ is not implemented"),
        ({"train_input": MAP | {"data_transforms": [{"name": "add_sink_tokens"}]}}, "data_transforms is not"),
        ({"train_input": MAP | {"shufle": True}}, "Did you mean 'shuffle'"),
        ({"train_input": MAP, "eval_input": MAP | {"use_vsl": True}}, "use_vsl is True in eval_input"),
        ({"train_input": MAP, "eval_input": SEVERSTAL}, "different kinds"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(params, cause):
    with pytest.raises(ConfigError, match=cause):
        data_config(params)


def test_a_file_cannot_name_a_function_or_split_the_data_in_two_ways():
    with pytest.raises(ValueError, match="dataset_map_fn"):
        train_input_dataloader({"train_input": MAP | {"data_dir": ".", "dataset_map_fn": "os.system"}})
    with pytest.raises(ValueError, match="pickles"):
        train_input_dataloader(
            {"train_input": {"data_processor": "HuggingFaceDataProcessorEli5", "dataset_path": "pandas"}}
        )
    shares = {"train_input": SEVERSTAL | {"train_test_split": 0.9}, "eval_input": SEVERSTAL | {"train_test_split": 0.5}}
    with pytest.raises(ConfigError, match="train_test_split"):
        eval_input_dataloader(shares)


def point_at_demo_data(tree, processor=None):
    """Also shrinks batches and pictures."""
    for child in tree.values() if isinstance(tree, dict) else tree if isinstance(tree, list) else ():
        point_at_demo_data(child, tree.get("data_processor", processor) if isinstance(tree, dict) else processor)
    if isinstance(tree, dict) and (processor := tree.get("data_processor", processor)):
        small = {"data_dir": demo(processor), "batch_size": 2, "num_workers": 0}
        if "image_shape" in tree:
            small["image_shape"] = [min(side, 64) for side in tree["image_shape"]]
        tree.update({name: value for name, value in small.items() if name in tree})


def test_published_files_run(samples):
    paths = sorted((samples / "modelzoo_params").glob("*.yaml"))
    assert paths
    for path in paths:
        point_at_demo_data(params := yaml.safe_load(path.read_text()))
        if "data_transforms" in path.read_text():
            with pytest.raises(ConfigError, match="data_transforms"):
                train_input_dataloader(params)
            continue
        module = module_for(params)
        loaders = train_input_dataloader(params), eval_input_dataloader(params)
        for loader in (*loaders, module.train_dataloader(), module.val_dataloader()):
            batch = next(iter(loader))
            assert len(batch["labels"] if isinstance(batch, dict) else batch.target) == 2, path.name


def test_a_mixture_goes_on_where_each_source_stopped_under_new_weights(tmp_path):
    folders = [str(write_h5(tmp_path / f"{first}/a.h5", make_samples(40, first=first))) for first in (0, 1000)]

    def loader(*weights):
        mixture = [{"data_dir": folder, "weight": weight} for folder, weight in zip(folders, weights, strict=True)]
        return train_input_dataloader({"train_input": MAP | {"mixture": mixture, "num_samples": 40}})

    first = loader(3, 1)
    begun = numbers(islice(first, 5))
    (second := loader(1, 3)).load_state_dict(first.state_dict())
    assert sorted(begun + numbers(second)) == [*range(20), *range(1000, 1020)]


def test_a_mixture_of_pictures_has_int32_targets_and_saves_its_schedule():
    section = {"data_processor": "ImageNet1KProcessor", "data_dir": "demo", "batch_size": 4, "num_samples": 8}
    loader = train_input_dataloader({"train_input": section})
    assert [batch.target.dtype for batch in loader] == [torch.int32] * 2
    assert loader.state_dict()["layout"]["mixture"]
