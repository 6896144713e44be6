"""Data layers, data set layouts, augmentation and synthetic scenes."""
