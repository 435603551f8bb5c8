_target_: datamodules.models.classifier.Classifier
arch: resnet18
