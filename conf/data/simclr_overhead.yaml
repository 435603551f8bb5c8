# SpaceML's recipe for pictures taken from above, which have no up or down.
_target_: datamodules.ssl.SimCLRDataModule
copies: 3
min_area: 0.5
interpolation: bilinear
rotation: 180
vflip_prob: 0.5
color_twist_prob: 1.0
brightness_range: [0.4, 1.5]
contrast_range: [0.4, 1.5]
saturation_range: [0.4, 1.5]
hue_range: [-20, 20]
gray_prob: 0.0
blur_prob: 0.0
val_crop: null
