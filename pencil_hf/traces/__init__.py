"""Traces: writing them, checking them and turning them into token ids."""
