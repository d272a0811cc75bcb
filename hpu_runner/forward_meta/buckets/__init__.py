"""The bucket plan: the shapes that a card compiles, its planner, and its file."""
