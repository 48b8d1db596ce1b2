"""Training, evaluation, counting, checkpoints and export."""
