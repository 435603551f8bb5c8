from datamodules.cli import main
from tests.segmentation.helpers import noise, save


def test_check_reads_masks_behind_a_url(tmp_path, server, capsys):
    for number in range(12):
        save(tmp_path / f"data/images/{number}.png", noise(8, 8, 3, seed=number))
        save(tmp_path / f"data/masks/{number}.png", noise(8, 8, top=2, seed=number))
    assert main(["check", "mask_folder", f"data.data_dir={server.url}/data/", "data.val_fraction=0"]) == 0
    assert "train  12 samples" in capsys.readouterr().out
