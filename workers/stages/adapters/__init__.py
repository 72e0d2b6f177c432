"""Trains the models of other libraries, which are optional, as stages."""
