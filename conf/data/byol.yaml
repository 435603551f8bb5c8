# BYOL (Grill 2020): milder colour than SimCLR's, and two views that differ in blur and solarisation.
_target_: datamodules.ssl.SimCLRDataModule
brightness_range: [0.6, 1.4]
contrast_range: [0.6, 1.4]
saturation_range: [0.8, 1.2]
hue_range: [-36, 36]
views:
  - {blur_prob: 1.0}
  - {blur_prob: 0.1, solarize_prob: 0.2}
