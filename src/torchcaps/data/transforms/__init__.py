"""The steps of preprocessing, each from a `Sample` to a `Sample`; and random augmentation."""
