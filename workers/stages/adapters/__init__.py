"""Stages that train the models of other libraries, which are optional."""
