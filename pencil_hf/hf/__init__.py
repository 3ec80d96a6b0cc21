"""A model among the tools of Hugging Face: enabling it, saving it and sharing it."""
