"""Small models for the built-in tasks: recipes, fresh data, training."""
