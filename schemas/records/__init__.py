"""The JSON records that a run stores."""
