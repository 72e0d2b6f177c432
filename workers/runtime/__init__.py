"""Process-wide concerns: devices, random number generators and failures."""
