"""The backbone that the reference classifier and SimCLR share."""

from torch import nn
from torchvision import models

from datamodules.errors import ConfigError
from datamodules.hints import did_you_mean


def resnet(arch: str, channels: int = 3) -> tuple[nn.Module, int]:
    """An untrained torchvision ResNet without its last layer, and the width of its output."""
    known = models.list_models(models, include=["resne*", "wide_resnet*"])
    if arch not in known:
        raise ConfigError(f"arch must be one of {', '.join(known)}, not '{arch}'.{did_you_mean(arch, known)}")
    network = models.get_model(arch, zero_init_residual=True)
    if channels != 3:
        network.conv1 = nn.Conv2d(channels, 64, kernel_size=7, stride=2, padding=3, bias=False)
    width, network.fc = network.fc.in_features, nn.Identity()
    return network, width
