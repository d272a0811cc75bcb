"""The three kinds of model, as Paddle layers: each runs the ops and blocks that it is given."""
