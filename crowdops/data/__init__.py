"""Photos, annotations, dataset layouts and augmentation."""
