# sota_imagenet's statistics and one-hot labels, with each of its optional augmentations on.
_target_: datamodules.classification.ImageFolderDataModule
mean: 0.5
std: 0.2
one_hot: true
random_interpolation: true
blur_prob: 0.2
color_twist_prob: 0.4
gray_prob: 0.2
re_prob: 0.3
