"""A net with its weights: prediction, evaluation and the model file."""
