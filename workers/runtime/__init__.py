"""Manages process-wide state: devices, random number generators and failures."""
