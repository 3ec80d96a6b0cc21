"""The ways to run one forward pass of the engine."""
