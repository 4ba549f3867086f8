"""DETR on a ResNet, with or without its mask head."""
