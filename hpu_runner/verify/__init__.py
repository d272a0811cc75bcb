"""Compare a back end with `reference`, op by op and on a model, and count its recipes."""
