# DINO (Caron 2021): BYOL's two views on large crops, and eight small ones, of 96 pixels beside 224.
_target_: datamodules.ssl.SimCLRDataModule
brightness_range: [0.6, 1.4]
contrast_range: [0.6, 1.4]
saturation_range: [0.8, 1.2]
hue_range: [-36, 36]
views:
  - {min_area: 0.4, blur_prob: 1.0}
  - {min_area: 0.4, blur_prob: 0.1, solarize_prob: 0.2}
  - {count: 8, size: 0.4286, min_area: 0.05, max_area: 0.4}
