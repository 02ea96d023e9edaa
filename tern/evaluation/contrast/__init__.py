"""`protocol=contrast`: whether a photo's right captions score above its wrong ones."""
