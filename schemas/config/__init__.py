"""The sections of a config, and the code that loads and checks one."""
