"""Hold a back end against `reference`: op by op, then on a model's tokens, then for recipes."""
