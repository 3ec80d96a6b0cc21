"""What a saved model carries: the rule, in `forward` and in `generate`. It needs only torch and transformers."""
