"""What the tests stand on: engines, registries, images and clients."""
