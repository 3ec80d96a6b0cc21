"""Generation under the rule. Token ids only; imports only torch and transformers, so it can be copied to the Hub."""
