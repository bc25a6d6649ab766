"""One trainer for both modes: settings, workers, the loop, checkpoints and metrics."""
