"""Running stock Detectron2 detectors on padded batches, for training and for detection."""
