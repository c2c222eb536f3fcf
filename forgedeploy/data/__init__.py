"""Dataset readers, train/validation/test splits, augmentation and forgery synthesis."""
