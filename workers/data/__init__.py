"""From a user's folder to prepared shards, and from those to the batch for a step."""
